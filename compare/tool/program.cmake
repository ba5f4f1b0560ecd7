retape_program(retape-compare)
