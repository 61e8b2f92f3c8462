check_tests += {'base': files('base.c')}
