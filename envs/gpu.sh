#!/bin/sh
# Builds an environment for GPU nodes, with the CUDA toolkit from NVIDIA's wheels. It needs only a C++ compiler.
#
#     gpu.sh UV PYTHON FOLDER LOCK [REQUIREMENT...]
set -eu
uv=$1 python=$2 folder=$3 lock=$4
shift 4
compiler=${CXX:-c++}
command -v "$compiler" >/dev/null || { echo "There is no C++ compiler. Install g++, or load its module." >&2; exit 2; }

printf '#include <%s>\n' concepts ranges span | "$compiler" -std=c++20 -fsyntax-only -x c++ - 2>/dev/null ||
    { echo "$compiler is too old for the engines' kernels. Load GCC 10 or later." >&2; exit 2; }

path_of() { "$folder/bin/python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }

# Triton compiles against Python's headers on the GPU nodes. A system's Python may lack them, and uv's has them.
has_headers='import os, sys, sysconfig; sys.exit(not os.path.isfile(sysconfig.get_path("include") + "/Python.h"))'
if "$uv" run --quiet --no-project --python "$python" python -c "$has_headers"; then
    "$uv" venv --quiet --allow-existing --python "$python" "$folder"
else
    "$uv" venv --quiet --allow-existing --managed-python --python 3.12 "$folder"
fi
grep -v -e '^transformer-engine-torch=' -e '^mamba-ssm=' "$lock" |
    "$uv" pip install --quiet --python "$folder" --no-deps --compile-bytecode -r - "$@"

# The wheels lack the names under which the engines link their kernels.
nvidia=$(path_of purelib)/nvidia
cuda=$nvidia/cu13
ln -sfn lib "$cuda/lib64"
for library in "$cuda"/lib/lib*.so.13; do ln -sf "${library##*/}" "${library%.13}"; done

# They also lack the driver's stub, which kernels link against. Like NVIDIA's, this one has every function of
# cuda.h, and each answers CUDA_ERROR_STUB_LIBRARY.
mkdir -p "$cuda/lib/stubs"
for streams in -U -D; do "$compiler" -E -P "${streams}CUDA_API_PER_THREAD_DEFAULT_STREAM" "$cuda/include/cuda.h"; done |
    sed -n 's/.*CUresult  *\(cu[A-Za-z0-9_]*\) *(.*/extern "C" int \1() { return 34; }/p' | sort -u |
    "$compiler" -shared -fPIC -Wl,-soname,libcuda.so.1 -x c++ - -o "$cuda/lib/stubs/libcuda.so"

if mamba=$(grep '^mamba-ssm=' "$lock"); then
    # Only its Triton kernels are used. Unless it is forced to build, it asks GitHub for a wheel.
    MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE "$uv" pip install --quiet --python "$folder" --no-deps \
        --compile-bytecode --no-build-isolation "$mamba"
fi

if engine=$(grep '^transformer-engine-torch=' "$lock"); then
    echo "Compiling Transformer Engine against torch, which takes about 15 minutes on one core."
    # Unless it is forced to build, it asks GitHub for a wheel. The setting only tells uv's cache which torch it is for.
    PATH="$(path_of scripts):$cuda/bin:$PATH" CUDA_HOME=$cuda CPATH="$nvidia/nccl/include:$nvidia/cudnn/include" \
        NVTE_PYTORCH_FORCE_BUILD=TRUE "$uv" pip install --quiet --python "$folder" --no-deps --compile-bytecode \
        --no-build-isolation --config-setting "built-for=$(grep '^torch=' "$lock")" "$engine"
fi
