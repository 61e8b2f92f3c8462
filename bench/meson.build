executable('kvferry-bench',
  'baseline.c', 'cache.c', 'common.c', 'control.c', 'main.c', 'memory_cuda.c', 'memory_host.c',
  'options.c', 'receiver.c', 'report.c', 'sender.c', 'side.c', 'workload.c',
  dependencies: [kvferry_dep, dependency('threads'), cc.find_library('dl', required: false)],
  install: true,
  kwargs: get_option('python') ? {'install_dir': package_dir, 'link_args': '-Wl,-rpath,$ORIGIN'}
                               : {'install_rpath': get_option('prefix') / get_option('libdir')})
