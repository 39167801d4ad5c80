/* Run the model once on made-up inputs. In the folder above this one:
 *
 *     cc -I. @name@-example/example.c -L. -l@name@ -Wl,-rpath,"$PWD" -o example
 *     ./example @name@.octavo
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "@name@.h"

/* The shape of each input, and the integer that fills it. */
static const struct {
    int64_t rank, shape[@max_axes@], fill;
} samples[] = {
@c_samples@
};

static octavo_tensor make_input(int64_t dtype, int64_t rank, const int64_t *shape, int64_t fill)
{
    size_t size = octavo_element_size(dtype), bytes = size;
    for (int64_t axis = 0; axis < rank; axis++)
        bytes *= (size_t)shape[axis];
    char *data = malloc(bytes);
    for (size_t offset = 0; data && offset < bytes; offset += size)
        memcpy(data + offset, &fill, size);
    return octavo_view(dtype, rank, shape, data, bytes);
}

int main(int argc, char **argv)
{
    @name@_model *model;
    octavo_error error;
    if (@name@_open(argc > 1 ? argv[1] : "@name@.octavo", 0, &model, &error) != OCTAVO_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    size_t input_count, output_count;
    const octavo_port *ports = @name@_inputs(&input_count);
    @name@_outputs(&output_count);
    octavo_tensor *inputs = calloc(input_count + output_count, sizeof *inputs);
    if (!inputs)
        return 1;
    octavo_tensor *outputs = inputs + input_count;
    for (size_t i = 0; i < input_count; i++)
        inputs[i] = make_input(ports[i].dtype, samples[i].rank, samples[i].shape, samples[i].fill);

    octavo_status status = @name@_run(model, inputs, input_count, outputs, output_count, &error);
    if (status != OCTAVO_OK)
        fprintf(stderr, "%s\n", error.message);
    for (size_t i = 0; status == OCTAVO_OK && i < output_count; i++) {
        printf("output %d: [", (int)i);
        for (int64_t axis = 0; axis < outputs[i].rank; axis++)
            printf("%s%ld", axis ? ", " : "", (long)outputs[i].shape[axis]);
        printf("]");
        if (outputs[i].dtype == OCTAVO_FLOAT32 && outputs[i].bytes > 0)
            printf(", starting with %g", *(const float *)outputs[i].data);
        printf("\n");
    }

    @name@_free(outputs, output_count);
    for (size_t i = 0; i < input_count; i++)
        free(inputs[i].data);
    free(inputs);
    @name@_close(model);
    return status != OCTAVO_OK;
}
