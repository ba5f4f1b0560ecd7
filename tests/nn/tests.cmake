target_compile_definitions(test-nn PRIVATE RETAPE_KEPT_CHECKPOINT="${CMAKE_CURRENT_LIST_DIR}/checkpoint_v1.safetensors")
