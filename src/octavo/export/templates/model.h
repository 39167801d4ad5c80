/* The C interface of @library_file@, a model exported by Octavo.
 *
 * Every function may be called from any thread, and several may run one handle at once.
 * A function that returns a status also writes a message to `error`, unless that is NULL.
 */
#ifndef OCTAVO_MODEL_@NAME@_H
#define OCTAVO_MODEL_@NAME@_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* These types are the same in every exported model's header. */
#ifndef OCTAVO_INTERFACE_1
#define OCTAVO_INTERFACE_1

typedef enum {
@c_statuses@
} octavo_status;

/* The codes are PyTorch's. A quantized type is accepted wherever its plain integers are. */
typedef enum {
@c_types@
} octavo_dtype;

/* Text in UTF-8, which may quote names from the model. It is empty after a success. */
typedef struct {
    char message[@message_bytes@];
} octavo_error;

/* Elements in row-major order. Describe your own memory with octavo_view().
 *
 * `spare_rows` is 0, but for a KV cache that has been fed back. That has shape
 * [batch, heads, rows, width], and so many unused rows follow each head's. Do not write to it.
 */
typedef struct {
    int64_t dtype;
    int64_t rank;
    const int64_t *shape;
    void *data;
    int64_t bytes; /* The length of `data`, spare rows included. */
    int64_t spare_rows;
    void *owner; /* NULL, unless a library allocated the tensor. */
} octavo_tensor;

#define OCTAVO_PER_TENSOR (-1)

/* An integer q stands for (q - zero_point) * scale. */
typedef struct {
    int64_t axis;  /* OCTAVO_PER_TENSOR, or the axis that has a scale for each position. */
    int64_t count; /* 1, or the length of that axis. */
    const float *scales;
    const int32_t *zero_points;
} octavo_quantization;

#define OCTAVO_ANY_SIZE (-1)

/* An input or an output of the model. */
typedef struct {
    const char *name;
    int64_t dtype;
    int64_t rank;                            /* It may be OCTAVO_ANY_SIZE. */
    const int64_t *shape;                    /* A dynamic axis has OCTAVO_ANY_SIZE. */
    const char *const *dimension_names;      /* An axis without a name has "". */
    const octavo_quantization *quantization; /* NULL, unless it holds quantized integers. */
} octavo_port;

/* Return the bytes of one element, or 0 for an unknown dtype. */
static inline size_t octavo_element_size(int64_t dtype)
{
    switch (dtype) {
@c_sizes@
    default:
        return 0;
    }
}

/* Describe `bytes` bytes of your own as a tensor. Nothing is copied, and nothing is written. */
static inline octavo_tensor octavo_view(int64_t dtype, int64_t rank, const int64_t *shape,
                                        const void *data, size_t bytes)
{
    octavo_tensor tensor = {dtype, rank, shape, (void *)(uintptr_t)data, (int64_t)bytes, 0, NULL};
    return tensor;
}

#endif

typedef struct @name@_model @name@_model;

/* Map the weights at `path`, which is UTF-8, and check that they are this library's.
 * `threads` counts the caller's own, and 0 means one for each core. On failure *model is NULL. */
octavo_status @name@_open(const char *path, int threads, @name@_model **model,
    octavo_error *error);

/* Stop the threads and unmap the weights. No run may be under way. Outputs stay valid. */
void @name@_close(@name@_model *model);

/* Return the instruction set in use, or NULL if the processor has none of the library's. */
const char *@name@_target(void);

/* Return the inputs or the outputs, in the order that a run takes them, and set *count. */
const octavo_port *@name@_inputs(size_t *count);
const octavo_port *@name@_outputs(size_t *count);

/* Run the model, and fill `outputs` with new tensors, which you free. A failure makes none.
 *
 * To continue a KV cache in place, copy the structs of the outputs into the next run's inputs,
 * and free them after that run.
 */
octavo_status @name@_run(@name@_model *model,
    const octavo_tensor *inputs, size_t input_count,
    octavo_tensor *outputs, size_t output_count, octavo_error *error);

/* Free tensors that this library made, and set them to zeros. Your own views are left alone. */
void @name@_free(octavo_tensor *tensors, size_t count);

/* Copy a tensor's elements, without spare rows, to a destination of `bytes` bytes. */
octavo_status @name@_copy(const octavo_tensor *tensor, void *destination, size_t bytes,
    octavo_error *error);

/* Make clamp(round_half_even(x / scale) + zero_point) of a float32 tensor. Free the result.
 * `dtype` is OCTAVO_QINT8, OCTAVO_QUINT8, OCTAVO_QINT32, or that of a quantized port. */
octavo_status @name@_quantize(const octavo_tensor *tensor,
    const octavo_quantization *parameters, int64_t dtype, octavo_tensor *result,
    octavo_error *error);

/* Make (q - zero_point) * scale in float32. Free the result. */
octavo_status @name@_dequantize(const octavo_tensor *tensor,
    const octavo_quantization *parameters, octavo_tensor *result, octavo_error *error);

#ifdef __cplusplus
}
#endif

#endif
