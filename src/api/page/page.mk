# The compiler does not list the files that .incbin takes in.
$(BUILD)/src/api/page/page.c.o: $(addprefix src/api/page/,page.html page.css common.js chat.js monitor.js)
