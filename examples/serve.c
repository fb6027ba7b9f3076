/* Serves one request to a rewritten SavedModel through TensorFlow's C API, without Python.
 *
 *   serve LIBRARY MODEL INPUT OUTPUT SIZE... < input.f32 > output.f32
 *
 * LIBRARY is what `tf-mkl-passes library-path` prints, or the same file in a copy of its folder.
 * With - in its place, the program never calls TF_LoadLibrary, like tensorflow_model_server.
 * INPUT and OUTPUT name float32 tensors, as `tf-mkl-passes doctor MODEL` lists them, and the SIZEs
 * are the input's shape. docs/serving.md shows how to build it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

enum { kMostAxes = 8, kLargestInput = 1 << 30 };

static void Fail(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

static void Check(const char* what, const TF_Status* status) {
  if (TF_GetCode(status) != TF_OK) Fail(what, TF_Message(status));
}

/* "node:1" is the second output of that node. */
static TF_Output FindTensor(TF_Graph* graph, char* name) {
  char* colon = strrchr(name, ':');
  if (colon) *colon = '\0';
  const TF_Output found = {TF_GraphOperationByName(graph, name), colon ? atoi(colon + 1) : 0};
  if (!found.oper || found.index < 0 || found.index >= TF_OperationNumOutputs(found.oper)) {
    Fail(name, "the model has no such tensor");
  }
  if (TF_OperationOutputType(found) != TF_FLOAT) Fail(name, "it is not float32");
  return found;
}

static TF_Tensor* ReadInput(int rank, char** sizes) {
  int64_t shape[kMostAxes];
  size_t bytes = sizeof(float);
  for (int i = 0; i < rank; ++i) {
    shape[i] = atoll(sizes[i]);
    if (shape[i] < 1 || (size_t)shape[i] > kLargestInput / bytes) Fail(sizes[i], "a bad size");
    bytes *= shape[i];
  }
  TF_Tensor* tensor = TF_AllocateTensor(TF_FLOAT, shape, rank, bytes);
  if (fread(TF_TensorData(tensor), 1, bytes, stdin) != bytes) Fail("the input", "it is too short");
  return tensor;
}

int main(int count, char** arguments) {
  if (count < 6 || count > 5 + kMostAxes) Fail("usage", "serve LIBRARY MODEL INPUT OUTPUT SIZE...");
  TF_Status* status = TF_NewStatus();

  /* The one call that a stock model does without. It comes before the model is loaded. */
  TF_Library* library = strcmp(arguments[1], "-") ? TF_LoadLibrary(arguments[1], status) : NULL;
  Check(arguments[1], status);

  TF_Graph* graph = TF_NewGraph();
  TF_SessionOptions* options = TF_NewSessionOptions();
  const char* tag = "serve";
  TF_Session* session =
      TF_LoadSessionFromSavedModel(options, NULL, arguments[2], &tag, 1, graph, NULL, status);
  Check(arguments[2], status);

  const TF_Output feed = FindTensor(graph, arguments[3]), fetch = FindTensor(graph, arguments[4]);
  TF_Tensor *input = ReadInput(count - 5, arguments + 5), *output = NULL;
  TF_SessionRun(session, NULL, &feed, &input, 1, &fetch, &output, 1, NULL, 0, NULL, status);
  Check("the request", status);
  const size_t bytes = TF_TensorByteSize(output);
  if (fwrite(TF_TensorData(output), 1, bytes, stdout) != bytes || fflush(stdout) != 0) {
    Fail("the output", "it cannot be written");
  }

  TF_DeleteTensor(output);
  TF_DeleteTensor(input);
  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  if (library) TF_DeleteLibraryHandle(library);
  TF_DeleteStatus(status);
  return 0;
}
