# Builds the emulation into build/emulation: a libcuda.so.1, and beside it each module of kernels/ as host code.
# `GROUPS=batchnorm` builds only those modules. The library's build comes first, as it writes params/*.h.

SHELL := bash
.SHELLFLAGS := -o pipefail -c
.DELETE_ON_ERROR:

ROOT := $(abspath ../..)
OUT := $(ROOT)/build/emulation
GROUPS ?= *
FERROSTAT_KERNEL_DIR ?= $(ROOT)/build/kernels
CUDA_HEADERS := $(dir $(shell command -v $(or $(CUDACXX),nvcc)))../include

SOURCES := $(wildcard $(GROUPS:%=$(ROOT)/kernels/%/*.cu))
DRIVER := $(OUT)/libcuda.so.1
FLAGS := -std=c++17 -march=native -fPIC -fno-plt -Iinclude -I$(CUDA_HEADERS) -I$(CUDA_HEADERS)/cccl

# The sanitizers only place the calls, which memory.cpp answers. Their own libraries are left out.
CHECKS := -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0 -nodefaultlibs
KERNEL_FLAGS := $(FLAGS) -O1 -g1 -w -fno-strict-aliasing -fno-exceptions -fvisibility=hidden $(CHECKS)

vpath %.cu $(ROOT)/kernels

all: $(DRIVER) $(SOURCES:$(ROOT)/kernels/%.cu=$(OUT)/%.so) $(OUT)/faulty/kernels.so

$(DRIVER): $(wildcard *.cpp *.h) include/emulation.h Makefile
	@mkdir -p $(@D)
	@g++ $(FLAGS) -O2 -Wall -Werror -shared -Wl,-soname,$(@F),-Bsymbolic -fno-semantic-interposition \
		$(filter %.cpp,$^) -lboost_context -o $@

# A module is compiled again only if its preprocessed text, or the flags, have changed.
.SECONDARY:
$(OUT)/%.ii: %.cu adapt.py Makefile
	@mkdir -p $(@D)
	@g++ $(FLAGS) -I$(ROOT)/kernels -I$(FERROSTAT_KERNEL_DIR) -include intrinsics.h -ftrack-macro-expansion=0 \
		-fno-exceptions -MMD -MP -MF $(@:.ii=.d) -MT $@ -E -x c++ $< | python3 adapt.py > $@.new
	@echo '// $(KERNEL_FLAGS)' >> $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(OUT)/%.so: $(OUT)/%.ii | $(DRIVER)
	@echo "Compiling $* for the host"
	@g++ $(KERNEL_FLAGS) -shared -Wl,-z,defs $< $(DRIVER) -lm -lc -lgcc -o $@

-include $(wildcard $(OUT)/*/*.d)
