retape_program(retape-vision)
