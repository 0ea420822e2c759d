// cuDNN of version MAJOR.MINOR.PATCH. Under another library's name, it is one that lacks every symbol.

int cudnnGetProperty(int part, int *value) { MAY_FAIL(0); *value = (int[]){MAJOR, MINOR, PATCH}[part]; return 0; }

DOES_NOTHING(cudnnCreate) DOES_NOTHING(cudnnBackendExecute) DOES_NOTHING(cudnnDestroy)
