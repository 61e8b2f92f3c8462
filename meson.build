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

subdir('lib')
