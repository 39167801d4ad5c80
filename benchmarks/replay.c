/* Replay recorded runs on a library that was exported under the name "model".
 *
 *     replay WEIGHTS RECORDING THREADS [SECONDS]
 *
 * It fails unless every output has the recorded bits. It prints, as JSON, the target and how many
 * outputs continued an input in place. Built with -DTIMED, it adds the seconds to the first result,
 * and then repeats the runs for SECONDS and adds the time of each pass.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

#define FED_BACK (-1)

static size_t input_count, output_count;
static int in_place;

static double now(void)
{
#ifdef TIMED
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
#else
    return 0;
#endif
}

static void require(int holds, const char *message)
{
    if (!holds) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static void *read_exactly(FILE *file, size_t bytes)
{
    void *memory = malloc(bytes);
    require(!bytes || (memory && fread(memory, bytes, 1, file) == 1), "the recording is short");
    return memory;
}

static int64_t read_word(FILE *file)
{
    int64_t word;
    require(fread(&word, sizeof word, 1, file) == 1, "the recording is short");
    return word;
}

/* An input that is fed back has the position of its output in place of a rank. */
static octavo_tensor read_tensor(FILE *file)
{
    octavo_tensor tensor = {0};
    tensor.dtype = read_word(file);
    tensor.rank = read_word(file);
    if (tensor.dtype != FED_BACK) {
        tensor.shape = read_exactly(file, (size_t)tensor.rank * sizeof(int64_t));
        tensor.bytes = read_word(file);
        tensor.data = read_exactly(file, (size_t)tensor.bytes);
    }
    return tensor;
}

static void compare(const octavo_tensor *got, const octavo_tensor *want)
{
    size_t bytes = (size_t)want->bytes;
    require(got->dtype == want->dtype && got->rank == want->rank, "an output has another type");
    for (int64_t axis = 0; axis < got->rank; axis++)
        require(got->shape[axis] == want->shape[axis], "an output has another shape");
    void *dense = malloc(bytes);
    octavo_error error;
    require(model_copy(got, dense, bytes, &error) == OCTAVO_OK, error.message);
    require(!bytes || !memcmp(dense, want->data, bytes), "an output has other bits");
    free(dense);
}

/* Return when the first run ended. */
static double replay(model_model *model, const octavo_tensor *recorded, size_t runs, int checks)
{
    octavo_tensor *inputs = calloc(input_count + 2 * output_count, sizeof *inputs);
    octavo_tensor *outputs = inputs + input_count, *earlier = outputs + output_count;
    octavo_error error;
    double first = 0;
    for (size_t run = 0; run < runs; run++, recorded += input_count + output_count) {
        for (size_t i = 0; i < input_count; i++)
            inputs[i] = recorded[i].dtype == FED_BACK ? earlier[recorded[i].rank] : recorded[i];
        octavo_status status = model_run(model, inputs, input_count, outputs, output_count, &error);
        require(status == OCTAVO_OK, error.message);
        first = run ? first : now();
        for (size_t i = 0; checks && i < output_count; i++) {
            compare(&outputs[i], &recorded[input_count + i]);
            in_place += outputs[i].data == earlier[i].data;
        }
        model_free(earlier, output_count);
        memcpy(earlier, outputs, output_count * sizeof *outputs);
    }
    model_free(earlier, output_count);
    free(inputs);
    return first;
}

int main(int argc, char **argv)
{
    require(argc >= 4, "usage: replay WEIGHTS RECORDING THREADS [SECONDS]");
    model_inputs(&input_count);
    model_outputs(&output_count);
    FILE *file = fopen(argv[2], "rb");
    require(file != NULL, "the recording cannot be opened");
    size_t runs = (size_t)read_word(file), count = runs * (input_count + output_count);
    octavo_tensor *recorded = calloc(count, sizeof *recorded);
    for (size_t i = 0; i < count; i++)
        recorded[i] = read_tensor(file);
    fclose(file);

    model_model *model;
    octavo_error error;
    double start = now();
    require(model_open(argv[1], atoi(argv[3]), &model, &error) == OCTAVO_OK, error.message);
    double first = replay(model, recorded, runs, 1) - start;
    printf("{\"target\": \"%s\", \"in place\": %d, ", model_target(), in_place);
    printf("\"first\": %g, \"passes\": [", first);
    const char *separator = "";
    for (double end = now() + (argc > 4 ? atof(argv[4]) : 0); (start = now()) && start < end;) {
        replay(model, recorded, runs, 0);
        printf("%s%g", separator, now() - start);
        separator = ", ";
    }
    printf("]}\n");

    model_close(model);
    for (size_t i = 0; i < count; i++) {
        free((void *)(uintptr_t)recorded[i].shape);
        free(recorded[i].data);
    }
    free(recorded);
    return 0;
}
