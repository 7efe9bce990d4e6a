# make NVIDIA=<folder holding cu13/ and nccl/> OUT=<folder> [check]
NVIDIA ?= $(abspath ../../target/nvidia/nvidia)
OUT ?= $(abspath ../../target/stand-ins)
MAKEFLAGS += -j2

CXXFLAGS = -std=c++20 -O2 -g1 -Wall -Wextra -Werror -Wno-missing-field-initializers -ffp-contract=off -pthread -I. \
	$(addprefix -isystem $(NVIDIA)/,cu13/include cu13/include/cccl nccl/include)
SHARED = $(wildcard *.h) exports.map Makefile

# One translation unit a library, since parsing the headers is most of the build. The rename keeps a running test from
# loading half a file.
UNIT = $(CXX) $(CXXFLAGS) $(addprefix -include ,$(filter %.cc,$^)) -x c++ /dev/null -x none -o $@.partial
PUBLISH = mv $@.partial $@
# `nodelete`: probing for a library opens and closes it, which must not unmap a running thread.
LIBRARY = $(UNIT) -shared -fPIC -fno-semantic-interposition \
	-Wl,-soname,$(@F),--version-script=exports.map,-z,nodelete,-z,defs && $(PUBLISH)

.PHONY: all check
all: $(addprefix $(OUT)/,libnccl.so.2 libcuda.so.1 libcuda.so libnvrtc.so.13 libcublas.so.13)

check: $(OUT)/self-test
	LD_LIBRARY_PATH=$(OUT) $<

$(OUT):
	@mkdir -p $@

# Fibers jump between stacks, which a shadow stack forbids.
$(OUT)/libcuda.so.1: $(wildcard driver/*) $(SHARED) | $(OUT)
	@$(LIBRARY)
$(OUT)/libcuda.so.1: private CXXFLAGS += -fcf-protection=none

$(OUT)/libcuda.so: | $(OUT)
	@ln -sf libcuda.so.1 $@

$(OUT)/libnccl.so.2: $(wildcard nccl/*) $(SHARED) | $(OUT)
	@$(LIBRARY)

$(OUT)/libnvrtc.so.13: $(wildcard nvrtc/*) $(SHARED) | $(OUT)
	@$(LIBRARY)
$(OUT)/libnvrtc.so.13: private CXXFLAGS += -DCOMPILER='"$(shell command -v $(CXX))"'

$(OUT)/libcublas.so.13: $(wildcard cublas/*) $(SHARED) | $(OUT)
	@$(LIBRARY)
$(OUT)/libcublas.so.13: private CXXFLAGS += -O3

$(OUT)/self-test: $(wildcard check/*) Makefile | all
	@$(UNIT) -O0 -L$(OUT) -l:libcuda.so.1 -l:libnccl.so.2 -l:libnvrtc.so.13 -l:libcublas.so.13 && $(PUBLISH)
