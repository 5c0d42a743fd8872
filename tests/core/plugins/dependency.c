/* A library that a plugin needs. */
int dependency_function(void);
int function_that_nothing_defines(void);

int dependency_function(void) {
#ifdef FAULT_HOLE
    return function_that_nothing_defines();
#else
    return 0;
#endif
}
