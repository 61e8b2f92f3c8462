sources += files('bytes.c', 'map.c', 'reason.c', 'text.c')
