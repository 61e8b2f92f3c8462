sources += files('channel.c')

if import('fs').exists('rdma/meson.build')
  subdir('rdma')
endif
