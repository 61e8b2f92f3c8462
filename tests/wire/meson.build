test('wire', executable('test-wire', 'handshake.c', 'recorded.c', dependencies: test_dep,
                        c_args: '-DRECORDINGS="@0@"'.format(meson.current_source_dir())))
fuzz_targets += {'wire': files('fuzz_wire.c')}
