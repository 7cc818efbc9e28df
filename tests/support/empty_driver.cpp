// A libcuda.so.1 that loads and can do nothing, as a broken driver.
