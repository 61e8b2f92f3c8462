if have_rdma
  check_tests += {'rdma-decisions': files('decisions.c')}
endif
