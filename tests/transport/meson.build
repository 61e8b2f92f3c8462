check_tests += {
  'transport': files('suite.c', 'rig.c', 'moves.c', 'frames.c', 'shm.c', 'tcp.c', 'host.c'),
}
