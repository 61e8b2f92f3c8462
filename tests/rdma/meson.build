check_tests += {'raw': files('raw.c', 'engines.c', 'devices.c')}

if have_rdma
  check_tests += {'rdma-decisions': files('decisions.c')}

  # These need a NIC, so `run` starts them and meson does not.
  executable('test-channel', 'channel.c', 'rig.c', 'devices.c', dependencies: test_dep)
  executable('test-rooms', 'rooms.c', 'engines.c', 'devices.c', dependencies: test_dep)
  shared_module('strict-nic', 'strict.c',
    link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'strict.map',
                '-Wl,--no-as-needed', '-libverbs'],
    link_depends: 'strict.map',
    dependencies: [dependency('threads'), cc.find_library('dl', required: false)])
endif
