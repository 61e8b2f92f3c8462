sources += files('memory.c', 'no_cuda.c')
have_cuda = false

if import('fs').exists('host/meson.build')
  subdir('host')
endif
