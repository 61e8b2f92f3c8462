# For any area's tests.
scene_sources = files('oracle.c', 'scene.c')

check_tests += {'layout': scene_sources + files(
  'caches.c', 'geometry.c', 'overlaps.c', 'property.c', 'refusals.c', 'suite.c', '../../lib/wire/layouts.c')}
fuzz_targets += {'layout': files('fuzz_layout.c', '../../lib/wire/layouts.c')}
