/* A DLL that helper.dll needs. */
__declspec(dllexport) int inner_function(void);

int inner_function(void) {
    return 0;
}
