project('kvferry', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-DKVF_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-Wshadow', '-Wvla', '-Wstrict-prototypes', '-Wmissing-prototypes',
                             '-Wformat=2', '-Wundef'),
  language: 'c')

if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
  add_project_link_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

if get_option('python')
  subdir('lib/python')
endif

subdir('lib')
subdir('lib/store')
subdir('lib/export')

# A project that embeds kvferry wants the libraries alone.
if meson.is_subproject()
  subdir_done()
endif

if get_option('python')
  subdir('bench')
  executable('kvferry-bench', dependencies: [bench_dep, kvferry_dep], install: true,
             kwargs: in_package)
elif get_option('tools')
  subdir('bench')
  subdir('examples')
endif

check_dep = dependency('check', required: get_option('tests'))
if check_dep.found()
  subdir('tests')
endif
