sources += files('channel.c')
