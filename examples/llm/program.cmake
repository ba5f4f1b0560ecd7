retape_program(retape-llm)
