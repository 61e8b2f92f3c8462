sources += files('handshake.c', 'layouts.c', 'message.c')
