/* Links the store, and checks that its errors reach the one kvf_last_error(). */
#include <kvferry_store.h>
#include <stdio.h>

int main(void)
{
    kvf_store_config config = {.struct_size = sizeof config, .name = "test", .memory = 16 << 20};
    kvf_store *store;
    if (kvf_store_open(&config, &store) != 0)
        return 1;
    kvf_store_close(store);

    config.struct_size = 1;
    if (kvf_store_open(&config, &store) != KVF_ERR_INVALID)
        return 1;
    puts(kvf_last_error());
    return 0;
}
