// Reads the table of three x86-64 instructions that have no CFI, on any host.
#include <assert.h>
#include <stdio.h>

#include <unspool.h>

enum { RBP = 6, RSP = 7 };

int main(void) {
    static const uint8_t code[] = {0x55, 0x5d, 0xc3}; // push rbp; pop rbp; ret
    unspool_sections sections = {.size = sizeof sections, .arch = UNSPOOL_ARCH_X86_64, .code = {0x100, code, sizeof code}};
    unspool_module *module;
    unspool_table *table;
    assert(unspool_module_new(&sections, &module) == UNSPOOL_OK);
    assert(unspool_table_new(module, NULL, &table) == UNSPOOL_OK);
    unspool_row rows[2];
    size_t count;
    assert(unspool_table_cfi_only(table) == UNSPOOL_OK);
    assert(unspool_table_read(table, rows, sizeof *rows, 2, &count) == UNSPOOL_OK && count == 0);
    unspool_table_free(table);

    assert(unspool_table_new(module, NULL, &table) == UNSPOOL_OK);
    assert(unspool_table_verify(table, true) == UNSPOOL_OK);
    unspool_module_free(module);
    assert(unspool_table_read(table, rows, 8, 2, &count) == UNSPOOL_ERROR_ARGUMENT);
    assert(unspool_table_read(table, rows, sizeof *rows, 2, &count) == UNSPOOL_OK && count == 2);
    assert(rows[0].frame_pointer.base == UNSPOOL_BASE_REGISTER && rows[0].frame_pointer.number == RBP);
    unspool_row pushed = rows[1];
    assert(pushed.start == 0x101 && pushed.limit == 0x102);
    assert(pushed.action == UNSPOOL_ACTION_STEP && pushed.method == UNSPOOL_METHOD_CODE);
    assert(pushed.cfa.number == RSP && pushed.cfa.offset == 16 && !pushed.cfa.is_loaded);
    assert(pushed.return_address.base == UNSPOOL_BASE_CFA && pushed.return_address.offset == -8);
    assert(pushed.frame_pointer.is_loaded && pushed.frame_pointer.offset == -16);
    assert(unspool_table_read(table, rows, sizeof *rows, 2, &count) == UNSPOOL_OK && count == 1);
    assert(unspool_table_read(table, rows, sizeof *rows, 2, &count) == UNSPOOL_OK && count == 0);
    unspool_table_free(table);
    puts("done");
}
