"""From a kernel's source to its launch: the driver, the device, the compiler and the launcher."""
