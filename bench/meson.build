bench_objects = static_library('bench',
  'baseline.c', 'cache.c', 'common.c', 'control.c', 'main.c', 'memory_cuda.c', 'memory_host.c',
  'options.c', 'receiver.c', 'report.c', 'sender.c', 'side.c', 'workload.c',
  include_directories: public_headers)
bench_dep = declare_dependency(
  link_whole: bench_objects,
  dependencies: [dependency('threads'), cc.find_library('dl', required: false)])

if get_option('python')
  # From bin/ there is no fixed path to the package, so the program there is linked statically.
  executable('kvferry-bench', dependencies: [bench_dep, kvferry_variants['static']], install: true)
else
  executable('kvferry-bench', dependencies: [bench_dep, kvferry_dep], install: true,
             install_rpath: get_option('prefix') / get_option('libdir'))
endif
