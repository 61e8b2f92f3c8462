# For helper programs, which have a main() of their own.
support_dep = declare_dependency(
  include_directories: include_directories('..'),
  dependencies: [internal_dep, cc.find_library('m')])

# For Check programs, which define test_suite().
test_dep = declare_dependency(
  link_with: static_library('test-main', 'main.c', dependencies: [support_dep, check_dep]),
  dependencies: [support_dep, check_dep])

# For programs that define allocation_fails().
allocations_dep = declare_dependency(
  sources: files('allocations.c'),
  link_args: '-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc')

replay_source = files('replay.c')
