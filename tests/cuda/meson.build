if not have_cuda
  subdir_done()
endif

subdir('fake')

test_cuda = executable('test-cuda', scene_sources,
  'copies.c', 'device.c', 'regions.c', 'rig.c', 'spread.c', 'suite.c', 'transfers.c', 'worker.c',
  c_args: '-DSTAND_IN_PATH="@0@"'.format(fake_cuda.full_path()),
  link_depends: fake_cuda,
  dependencies: test_dep)
test('cuda', test_cuda, depends: fake_cuda, timeout: 600)
