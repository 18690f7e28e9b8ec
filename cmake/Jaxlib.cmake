# Sets JAXLIB_INCLUDE_DIR and JAXLIB_VERSION, from the jaxlib that the build's Python has.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.metadata import distribution as d; j = d('jaxlib'); print(j.locate_file('jaxlib/include'), j.version, sep=';')"
  OUTPUT_VARIABLE jaxlib
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT jaxlib JAXLIB_INCLUDE_DIR JAXLIB_VERSION)
