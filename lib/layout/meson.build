sources += files('fuse.c', 'judge.c', 'layout.c', 'match.c', 'overlap.c', 'plan.c', 'walk.c')
