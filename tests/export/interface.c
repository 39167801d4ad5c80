/* The C interface, on the two libraries of support.exports.lookup_model. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "other.h"

#define CHECK(condition) check(condition, __LINE__)
#define SUCCEEDS(call) CHECK((call) == OCTAVO_OK && !error.message[0])
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(error.message, words))
#define VIEW(dtype, shape, data) \
    octavo_view(dtype, sizeof shape / sizeof *shape, shape, data, sizeof data)

static octavo_error error;

static const int64_t rows[] = {2}, matrix[] = {2, 4}, ids[] = {2, 0};
static const uint8_t pixels[] = {10, 12, 14, 16, 0, 255, 10, 11};
static const float sums[] = {8, 10, 12, 14, -5, 123.5f, 2, 3.5f};

static void check(int holds, int line)
{
    if (!holds) {
        fprintf(stderr, "line %d fails, with the message: %s\n", line, error.message);
        exit(1);
    }
}

static int holds(const octavo_tensor *tensor, const void *expected, size_t bytes)
{
    return tensor->bytes == (int64_t)bytes && !memcmp(tensor->data, expected, bytes);
}

static void test_ports(void)
{
    size_t count;
    const octavo_port *in = model_inputs(&count);
    CHECK(count == 2 && !strcmp(in[1].name, "pixels") && in[1].dtype == OCTAVO_UINT8);
    CHECK(in[1].rank == 2 && in[1].shape[0] == OCTAVO_ANY_SIZE && in[1].shape[1] == 4);
    CHECK(!strcmp(in[1].dimension_names[0], "N") && !in[0].quantization);
    const octavo_quantization *q = in[1].quantization;
    CHECK(q->axis == OCTAVO_PER_TENSOR && q->scales[0] == 0.5f && q->zero_points[0] == 10);
    const octavo_port *out = model_outputs(&count);
    q = out[1].quantization;
    CHECK(count == 2 && !out[0].quantization && q->axis == 1 && q->count == 4);
    CHECK(q->scales[2] == 4 && q->zero_points[2] == -2);
    CHECK(!strcmp(other_inputs(NULL)->name, "*/ \"; int x; /* \\ %s%n @name@ é\n#error\x1b[2J"));
}

static void test_opening(void)
{
    model_model *model;
    FAILS(model_open("missing", 1, &model, &error), OCTAVO_UNREADABLE_FILE, "missing");
    FAILS(model_open("damaged.octavo", 1, &model, &error), OCTAVO_WRONG_WEIGHTS, "checksum");
    FAILS(model_open("short.octavo", 2, &model, &error), OCTAVO_WRONG_WEIGHTS, "bytes");
    FAILS(model_open("empty.octavo", 1, &model, &error), OCTAVO_WRONG_WEIGHTS, "bytes");
    FAILS(model_open("other.octavo", 1, &model, &error), OCTAVO_WRONG_WEIGHTS, "another library");
    FAILS(model_open(NULL, 1, &model, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_open("model.octavo", 1, NULL, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_open("model.octavo", -1, &model, &error), OCTAVO_INVALID_ARGUMENT, "threads");
    CHECK(model_open(".", 1, &model, NULL) != OCTAVO_OK && !model);
    model_close(NULL);
    model_free(NULL, 2);
}

static void test_two_models(model_model *model, other_model *other)
{
    const int8_t integers[] = {8, 6, 1, 31, -5, 63, -2, 10};
    const float differences[] = {-8, -8, -8, -8, -5, 121.5f, -2, -2.5f};
    octavo_tensor in[] = {VIEW(OCTAVO_INT64, rows, ids), VIEW(OCTAVO_QUINT8, matrix, pixels)};
    octavo_tensor out[2], others[2];
    SUCCEEDS(model_run(model, in, 2, out, 2, &error));
    SUCCEEDS(other_run(other, in, 2, others, 2, &error));
    CHECK(holds(&out[0], sums, sizeof sums) && holds(&out[1], integers, sizeof integers));
    CHECK(holds(&others[0], differences, sizeof differences));
    float copy[8];
    FAILS(model_copy(&out[0], copy, 31, &error), OCTAVO_INVALID_ARGUMENT, "take 32");
    FAILS(model_copy(&out[0], NULL, 32, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_copy(NULL, copy, 32, &error), OCTAVO_INVALID_ARGUMENT, "null");
    model_free(out, 2);
    model_free(out, 2);
    model_free(in, 2);
    other_free(others, 2);
    CHECK(!out[0].data && in[0].data);
    FAILS(model_run((model_model *)other, in, 2, out, 2, &error), OCTAVO_INVALID_ARGUMENT, "another");
    in[0].dtype = OCTAVO_FLOAT64;
    FAILS(other_run(other, in, 2, out, 2, &error), OCTAVO_WRONG_DTYPE, "%s%n");
}

static void test_bad_inputs(model_model *model)
{
    const int64_t wide[] = {1, 8}, one[] = {1}, negative[] = {-2}, huge[] = {INT64_MAX, INT64_MAX};
    const int64_t beyond[] = {0, 3}, first[] = {0};
    const octavo_tensor good[] = {VIEW(OCTAVO_INT64, rows, ids), VIEW(OCTAVO_UINT8, matrix, pixels)};
    octavo_tensor in[2], out[2];
#define REFUSED(change, status, words) \
    memcpy(in, good, sizeof in), change; \
    FAILS(model_run(model, in, 2, out, 2, &error), status, words); \
    CHECK(!out[0].data && !out[1].owner)
    REFUSED(in[1].dtype = OCTAVO_INT8, OCTAVO_WRONG_DTYPE, "is int8, but the model takes uint8");
    REFUSED(in[1].dtype = 8, OCTAVO_WRONG_DTYPE, "unknown dtype");
    REFUSED(in[1].dtype = INT64_MIN, OCTAVO_WRONG_DTYPE, "unknown dtype");
    REFUSED(in[1].shape = wide, OCTAVO_WRONG_SHAPE, "length 8 on axis 1");
    REFUSED(in[1].shape = huge, OCTAVO_WRONG_SHAPE, "too large");
    REFUSED(in[0].shape = negative, OCTAVO_WRONG_SHAPE, "negative");
    REFUSED(in[0].shape = NULL, OCTAVO_INVALID_ARGUMENT, "null shape");
    REFUSED(in[0].data = NULL, OCTAVO_INVALID_ARGUMENT, "null data");
    REFUSED(in[0].bytes = 8, OCTAVO_WRONG_SHAPE, "8 bytes");
    REFUSED(in[0].rank = 1000, OCTAVO_WRONG_SHAPE, "rank 1000");
    REFUSED(in[0].spare_rows = 1, OCTAVO_WRONG_SHAPE, "spare rows");
    REFUSED(in[0] = octavo_view(OCTAVO_INT64, 0, NULL, ids, 8), OCTAVO_WRONG_SHAPE, "rank 0");
    REFUSED(in[0] = VIEW(OCTAVO_INT64, one, first), OCTAVO_WRONG_SHAPE, "[1], [2, 4]");
    REFUSED(in[0] = VIEW(OCTAVO_INT64, rows, beyond), OCTAVO_INVALID_DATA, "index 3 is out of");
    FAILS(model_run(NULL, good, 2, out, 2, &error), OCTAVO_INVALID_ARGUMENT, "handle");
    FAILS(model_run(model, NULL, 2, out, 2, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_run(model, good, 2, NULL, 2, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_run(model, good, 1, out, 2, &error), OCTAVO_INVALID_ARGUMENT, "2 inputs");
    FAILS(model_run(model, good, 2, out, 3, &error), OCTAVO_INVALID_ARGUMENT, "2 outputs");
    FAILS(model_run(model, in, 2, in, 2, &error), OCTAVO_INVALID_ARGUMENT, "overlap");
    CHECK(model_run(model, in, 2, out, 2, NULL) == OCTAVO_INVALID_DATA);
    SUCCEEDS(model_run(model, good, 2, out, 2, &error));
    CHECK(holds(&out[0], sums, sizeof sums));
    model_free(out, 2);
}

/* Windows does not let a mapped file be shortened. */
static void test_shortened_weights(void)
{
    model_model *model;
    octavo_tensor in[] = {VIEW(OCTAVO_INT64, rows, ids), VIEW(OCTAVO_UINT8, matrix, pixels)}, out[2];
    SUCCEEDS(model_open("copy.octavo", 1, &model, &error));
    FILE *file = fopen("copy.octavo", "wb");
    if (file) {
        fclose(file);
        FAILS(model_run(model, in, 2, out, 2, &error), OCTAVO_WRONG_WEIGHTS, "while it was open");
    }
    model_close(model);
}

/* Some of these runs are long enough to be shared with the workers. */
static void *call_repeatedly(void *model)
{
    for (int64_t count = 0; count < 100000; count = 3 * count + 1) {
        int64_t shape[] = {count, 4}, *indices = malloc((size_t)count * 8);
        uint8_t *shades = malloc((size_t)count * 4);
        for (int64_t i = 0; i < 4 * count; i++)
            indices[i / 4] = i / 4 % 3, shades[i] = (uint8_t)(i + count);
        octavo_tensor out[2], in[] = {
            octavo_view(OCTAVO_INT64, 1, shape, indices, (size_t)count * 8),
            octavo_view(OCTAVO_UINT8, 2, shape, shades, (size_t)count * 4),
        };
        CHECK(model_run(model, in, 2, out, 2, NULL) == OCTAVO_OK && out[0].shape[0] == count);
        for (int64_t i = 0; i < 4 * count; i++)
            CHECK(((float *)out[0].data)[i] == (float)(i % 12) + (float)(shades[i] - 10) / 2);
        model_free(out, 2);
        free(indices);
        free(shades);
    }
    return NULL;
}

static void test_several_callers(model_model *model)
{
    pthread_t callers[4];
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&callers[i], NULL, call_repeatedly, model));
    for (int i = 0; i < 4; i++)
        pthread_join(callers[i], NULL);
}

static void test_quantizing(void)
{
    const float x[] = {0.5f, 1.5f, 2.5f, -300, INFINITY, NAN, 3e9f, 16777216};
    const uint8_t bytes[] = {3, 5, 5, 0, 255, 0, 255, 255};
    const int32_t words[] = {3, 5, 5, -297, INT32_MAX, INT32_MIN, INT32_MAX, 16777219};
    const float restored[] = {0, 2, 2, -3, 252, -3, 252, 252};
    float scale = 1;
    int32_t zero = 3;
    octavo_quantization q = {OCTAVO_PER_TENSOR, 1, &scale, &zero};
    octavo_tensor floats = VIEW(OCTAVO_FLOAT32, matrix, x), made[3], *y = made;
    SUCCEEDS(model_quantize(&floats, &q, OCTAVO_QUINT8, &made[0], &error));
    SUCCEEDS(model_quantize(&floats, &q, OCTAVO_QINT32, &made[1], &error));
    SUCCEEDS(model_dequantize(&made[0], &q, &made[2], &error));
    CHECK(made[0].dtype == 13 && made[0].rank == 2 && holds(&made[0], bytes, sizeof bytes));
    CHECK(holds(&made[1], words, sizeof words) && holds(&made[2], restored, sizeof restored));
    model_free(made, 3);

    FAILS(model_dequantize(&floats, &q, y, &error), OCTAVO_WRONG_DTYPE, "float32");
    FAILS(model_quantize(&floats, &q, OCTAVO_INT64, y, &error), OCTAVO_WRONG_DTYPE, "int64");
    FAILS(model_quantize(&floats, &q, 99, y, &error), OCTAVO_WRONG_DTYPE, "99");
    FAILS(model_quantize(&floats, NULL, OCTAVO_QINT8, y, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_quantize(NULL, &q, OCTAVO_QINT8, y, &error), OCTAVO_INVALID_ARGUMENT, "null");
    FAILS(model_quantize(&floats, &q, OCTAVO_QINT8, NULL, &error), OCTAVO_INVALID_ARGUMENT, "null");
#define NOT_QUANTIZED(change, status, words) \
    change; \
    FAILS(model_quantize(&floats, &q, OCTAVO_QINT8, y, &error), status, words)
    NOT_QUANTIZED(zero = 128, OCTAVO_INVALID_ARGUMENT, "-128 to 127");
    NOT_QUANTIZED(scale = 0, OCTAVO_INVALID_ARGUMENT, "positive");
    NOT_QUANTIZED(q.scales = NULL, OCTAVO_INVALID_ARGUMENT, "null");
    NOT_QUANTIZED(q.axis = 1, OCTAVO_WRONG_SHAPE, "needs 4");
    NOT_QUANTIZED(q.axis = 2, OCTAVO_WRONG_SHAPE, "axis 2");
}

int main(void)
{
    model_model *model;
    other_model *other;
    test_ports();
    test_opening();
    test_shortened_weights();
    test_quantizing();
    SUCCEEDS(model_open("model.octavo", 3, &model, &error));
    SUCCEEDS(other_open("other.octavo", 0, &other, &error));
    test_two_models(model, other);
    other_close(other);
    test_bad_inputs(model);
    test_several_callers(model);
    model_close(model);
    puts("passed");
    return 0;
}
