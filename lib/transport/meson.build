sources += files('channel.c', 'flow.c', 'flow_in.c', 'flow_out.c')

if import('fs').exists('rdma/meson.build')
  subdir('rdma')
endif
