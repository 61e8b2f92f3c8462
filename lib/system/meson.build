sources += files('log.c', 'poller.c', 'socket.c', 'thread.c', 'vigil.c')
