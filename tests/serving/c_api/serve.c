// Serves one request from a SavedModel through TensorFlow's C API.
//
//   serve EXPORT INPUT_OP OUTPUT_OP < request > answer
//
// The request is a batch of strings, each after its length as a uint32. The answer is the raw
// bytes of the output tensor.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "tensorflow/c/c_api.h"

enum { kMaxBatch = 4096 };

static void Require(int holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "serve: %s\n", message);
  exit(1);
}

static void Check(const TF_Status* status) {
  Require(TF_GetCode(status) == TF_OK, TF_Message(status));
}

static TF_Output OutputNamed(TF_Graph* graph, const char* name) {
  const TF_Output output = {TF_GraphOperationByName(graph, name), 0};
  Require(output.oper != NULL, "the graph has no such op");
  return output;
}

static TF_Tensor* ReadRequest(void) {
  static TF_TString strings[kMaxBatch];
  int64_t count = 0;
  for (uint32_t size; fread(&size, sizeof(size), 1, stdin) == 1; ++count) {
    Require(count < kMaxBatch, "the batch is too large");
    TF_TString_Init(&strings[count]);
    char* text = TF_TString_ResizeUninitialized(&strings[count], size);
    Require(fread(text, 1, size, stdin) == size, "the request is cut short");
  }
  TF_Tensor* tensor = TF_AllocateTensor(TF_STRING, &count, 1, count * sizeof(TF_TString));
  TF_TString* elements = TF_TensorData(tensor);
  for (int64_t i = 0; i < count; ++i) {
    TF_TString_Init(&elements[i]);
    TF_TString_AssignView(&elements[i], TF_TString_GetDataPointer(&strings[i]),
                          TF_TString_GetSize(&strings[i]));
  }
  return tensor;
}

int main(int argc, char** argv) {
  Require(argc == 4, "usage: serve EXPORT INPUT_OP OUTPUT_OP");
  TF_Status* status = TF_NewStatus();
  TF_Graph* graph = TF_NewGraph();
  const char* tag = "serve";
  TF_Session* session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, argv[1], &tag, 1,
                                                     graph, NULL, status);
  Check(status);

  const TF_Output input = OutputNamed(graph, argv[2]), output = OutputNamed(graph, argv[3]);
  TF_Tensor *request = ReadRequest(), *answer = NULL;
  TF_SessionRun(session, NULL, &input, &request, 1, &output, &answer, 1, NULL, 0, NULL, status);
  Check(status);
  const size_t size = TF_TensorByteSize(answer);
  Require(fwrite(TF_TensorData(answer), 1, size, stdout) == size, "cannot write the answer");

  TF_DeleteSession(session, status);
  Check(status);
  return 0;
}
