version_script = meson.current_source_dir() / 'kvferry.map'

shared_kvferry = shared_library('kvferry',
  link_whole: internal_library,
  dependencies: dependencies,
  link_args: '-Wl,--version-script=' + version_script,
  link_depends: version_script,
  override_options: ['b_lundef=false'],
  version: meson.project_version(),
  install: true)
