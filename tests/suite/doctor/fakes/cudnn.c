// cuDNN of version MAJOR.MINOR.PATCH. Under another library's name, it is one that lacks every symbol.

int cudnnGetProperty(int part, int *value) { MAY_FAIL(0); *value = (int[]){MAJOR, MINOR, PATCH}[part]; return 0; }
size_t cudnnGetCudartVersion() { return setting("FAKE_CUDNN_CUDA", 12090); }

DOES_NOTHING(cudnnCreate) DOES_NOTHING(cudnnDestroy) DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(cudnnBackendCreateDescriptor) DOES_NOTHING(cudnnBackendDestroyDescriptor)
DOES_NOTHING(cudnnBackendSetAttribute) DOES_NOTHING(cudnnBackendGetAttribute)
DOES_NOTHING(cudnnBackendFinalize) DOES_NOTHING(cudnnBackendExecute)
