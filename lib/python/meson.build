# The package has no extension module, so one wheel serves every Python 3. meson-python tags a wheel
# that way, and still for one platform, if all is "pure" but a native program in bin/: see bench/.
package_dir = import('python').find_installation().get_install_dir(pure: true) / 'kvferry'
in_package = {'install_dir': package_dir, 'build_rpath': '$ORIGIN', 'install_rpath': '$ORIGIN'}

install_subdir('kvferry',
  install_dir: package_dir,
  strip_directory: true,
  exclude_directories: run_command('find', 'kvferry', '-name', '__pycache__', '-printf', '%P\n',
                                   check: true).stdout().split(),
  install_tag: 'python-runtime')

# A wheel should need libc alone, so it takes in each library that has an archive fit for that.
foreach package, probe : {'libsodium': ['sodium', 'sodium_init'],
                          'libxxhash': ['xxhash', 'XXH3_64bits'],
                          'liburing': ['uring', 'io_uring_queue_init'],
                          'hiredis': ['hiredis', 'redisConnect']}
  system = dependency(package, required: false, static: true)
  archive = cc.find_library(probe[0], required: false, static: true)
  if system.found() and archive.found() and cc.links(
      'void @0@(void); void use(void) { @0@(); }'.format(probe[1]),
      args: ['-shared', '-fPIC', '-Wl,--exclude-libs,ALL'],
      dependencies: archive,
      name: package + ' inside a shared library')
    meson.override_dependency(package, declare_dependency(
      dependencies: [system.partial_dependency(compile_args: true), archive],
      version: system.version()))
  endif
endforeach
