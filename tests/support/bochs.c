/* Runs this process's own code, on its own memory, on the x86 core in the bochscpu-python package.
 *
 * That library reaches its memory, its hooks and its instructions through dynamic symbols. This file
 * is linked in front of it, so the definitions here replace the library's. bochs.py is the caller.
 */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE = 4096, GIGABYTE_BITS = 30, EXECUTE = 2, INVALID_OPCODE = 0x06 };

/* Offsets in the library's processor and decoded instruction, as version 0.4.0 has them. */

enum { INSTRUCTION_ADDRESS = 0x110, MASK_REGISTERS = 0xC08 };
enum { DESTINATION = 0x14, SOURCE = 0x15, IMMEDIATE = 0x20 };

extern uint8_t bx_cpu[];

#if !__GLIBC_PREREQ(2, 38)
/* The library names these newer functions, for parsing settings that it is never given here. */
void __isoc23_strtoull(void) { abort(); }
void __isoc23_sscanf(void) { abort(); }
#endif

/* The processor model. The library always asks for the same one, and is given `create_model`. */

void *(*create_model)(void *cpu);

void *create_default_model(void *cpu) __asm__("_Z23create_corei3_cnl_cpuidP8BX_CPU_C");
void *create_default_model(void *cpu) { return create_model(cpu); }

/* Memory. A guest's virtual address is the host's. Physical addresses have only 40 bits, so each
 * gigabyte of the host gets the next free physical one when it is first touched. The page tables
 * that say so begin at physical address 0, and are worked out as they are read. */

enum { FIRST_FRAME = 4 /* Devices are below 4 GB. */, FRAMES = 1024 };
enum { PRESENT_WRITABLE_ACCESSED = 0x23, LARGE_DIRTY = 0xC0 };

static uint64_t host_gigabyte[FRAMES], frames_used = FIRST_FRAME;

static uint64_t page_table_entry(uint64_t address) {
    if (address < PAGE) return (address / 8 + 1) * PAGE | PRESENT_WRITABLE_ACCESSED;
    uint64_t gigabyte = (address - PAGE) / 8, frame = FIRST_FRAME;
    while (frame < frames_used && host_gigabyte[frame] != gigabyte) frame++;
    if (frame == FRAMES) abort();
    if (frame == frames_used) host_gigabyte[frames_used++] = gigabyte;
    return frame << GIGABYTE_BITS | PRESENT_WRITABLE_ACCESSED | LARGE_DIRTY;
}

static uint8_t *host_address(uint64_t physical) {
    uint64_t offset = physical & ((1 << GIGABYTE_BITS) - 1);
    return (uint8_t *)(host_gigabyte[physical >> GIGABYTE_BITS] << GIGABYTE_BITS | offset);
}

void mem_read_phy(unsigned cpu, uint64_t physical, unsigned size, void *data) {
    if (physical >> GIGABYTE_BITS < FIRST_FRAME) *(uint64_t *)data = page_table_entry(physical);
    else memcpy(data, host_address(physical), size);
}

void mem_write_phy(unsigned cpu, uint64_t physical, unsigned size, const void *data) {
    memcpy(host_address(physical), data, size);
}

/* All other code reads as invalid opcodes, so the core stops when control leaves generated code. */

int (*is_generated_code)(void *address);

uint8_t *mem_guest_to_host(unsigned cpu, uint64_t physical, unsigned access) {
    static _Alignas(PAGE) uint8_t invalid[PAGE] = {[0 ... PAGE - 1] = INVALID_OPCODE};
    uint8_t *address = host_address(physical);
    return access == EXECUTE && !is_generated_code(address) ? invalid + physical % PAGE : address;
}

/* Running. */

void cpu_loop(unsigned cpu);

static jmp_buf stopped;
static unsigned exception_vector;

void bx_instr_exception(unsigned cpu, unsigned vector, unsigned error_code) {
    exception_vector = vector;
    _longjmp(stopped, 1);
}

unsigned run_until_exception(uint64_t *address) {
    if (!_setjmp(stopped)) cpu_loop(0);
    *address = *(uint64_t *)(bx_cpu + INSTRUCTION_ADDRESS);
    return exception_vector;
}

/* The library's own hooks cost more than most instructions do. */

void bx_instr_before_execution(void) {}
void bx_instr_after_execution(void) {}
void bx_instr_lin_access(void) {}
void bx_instr_cnear_branch_taken(void) {}
void bx_instr_cnear_branch_not_taken(void) {}

/* The library's kshiftlw and kshiftrw give 0 for a count of 15, which Intel's manual allows and LLVM
 * uses. */

void next_instruction(uint8_t *instruction) __asm__("_ZN8BX_CPU_C3NOPEP15bxInstruction_c");
void kshiftlw(uint8_t *instruction) __asm__("_ZN8BX_CPU_C18KSHIFTLW_KGwKEwIbREP15bxInstruction_c");
void kshiftrw(uint8_t *instruction) __asm__("_ZN8BX_CPU_C18KSHIFTRW_KGwKEwIbREP15bxInstruction_c");

static void shift_mask(uint8_t *instruction, int left) {
    uint64_t *masks = (uint64_t *)(bx_cpu + MASK_REGISTERS);
    unsigned mask = (uint16_t)masks[instruction[SOURCE]], count = instruction[IMMEDIATE];
    masks[instruction[DESTINATION]] = count > 15 ? 0 : (uint16_t)(left ? mask << count : mask >> count);
    next_instruction(instruction);
}

void kshiftlw(uint8_t *instruction) { shift_mask(instruction, 1); }
void kshiftrw(uint8_t *instruction) { shift_mask(instruction, 0); }
