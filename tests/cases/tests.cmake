target_link_libraries(test-cases PRIVATE hwy::hwy)
