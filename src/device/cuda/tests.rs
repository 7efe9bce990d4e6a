//! The kernels as NVIDIA's real compiler makes them.

use std::collections::BTreeMap;

use super::cublas::Cublas;
use super::nvrtc::Output;
use super::program::KERNELS;

#[test]
#[ignore = "needs NVIDIA's wheels; scripts/stand-in-checks runs it"]
fn the_real_nvrtc_compiles_every_kernel_and_the_real_cublas_loads() {
    for architecture in [75, 80, 90, 100] {
        assert!(KERNELS.compile(architecture).unwrap().starts_with(b"\x7fELF"));
    }
    let refusal = KERNELS.compile(1).unwrap_err().to_string();
    assert!(
        refusal.contains("cannot compile kernels.cu for sm_1: NVRTC_ERROR_INVALID_OPTION"),
        "{refusal}"
    );
    assert_eq!(Cublas::get().unwrap().version[0], 13);
}

/// The kernels whose threads take one element at a time, with neighbouring threads on neighbouring elements.
const BY_ELEMENTS: [&str; 7] =
    ["row_norm", "norm_", "rotary_table", "rotate", "dropout", "swap_axes", "softmax"];

/// A kernel's loads or stores: the PTX instructions with one prefix, such as `ld.global`.
struct Accesses {
    /// The bytes that each vector instruction moves.
    vectors: Vec<usize>,
    scalars: usize,
}

fn accesses(code: &str, operation: &str) -> Accesses {
    let bytes = |instruction: &str| {
        let (lanes, element) = instruction.split_once(".v")?.1.split_once('.')?;
        Some(lanes.parse::<usize>().ok()? * element[1..].parse::<usize>().ok()? / 8)
    };
    let all = || code.split_whitespace().filter(|word| word.starts_with(operation));
    let vectors = Vec::from_iter(all().filter_map(bytes));
    Accesses { scalars: all().count() - vectors.len(), vectors }
}

#[test]
#[ignore = "needs NVIDIA's wheels; scripts/stand-in-checks runs it"]
fn the_real_nvrtc_gives_the_kernels_vector_loads_and_stores() {
    let ptx = String::from_utf8(KERNELS.compile_to(Output::Ptx, 90).unwrap()).unwrap();
    let kernels =
        BTreeMap::from_iter(ptx.split(".entry ").skip(1).filter_map(|code| code.split_once('(')));
    let mut listed = KERNELS.kernels.to_vec();
    listed.sort_unstable();
    assert_eq!(Vec::from_iter(kernels.keys().copied()), listed);

    for (name, code) in kernels {
        // The bytes of its loads and of its stores. A cast's narrow side has as many elements as its wide one.
        let expected = match name {
            "draw_constant"
            | "draw_uniform"
            | "draw_normal"
            | "add_sums"
            | "squared_error"
            | "average_over_samples"
            | "mark_non_finite"
            | "clip" => continue,
            _ if BY_ELEMENTS.iter().any(|prefix| name.starts_with(prefix)) => continue,
            "sum_squares" | "summarize_scores" => [Some(16), None],
            "cast_bf16_f32" | "cast_f16_f32" | "cast_i32_i64" => [Some(8), Some(16)],
            "cast_f32_bf16" | "cast_f32_f16" | "cast_i64_i32" => [Some(16), Some(8)],
            "cast_u8_i64" => [Some(2), Some(16)],
            "cast_i64_u8" => [Some(16), Some(2)],
            _ => [Some(16), Some(16)],
        };
        for (operation, expected) in ["ld.global", "st.global"].into_iter().zip(expected) {
            let Some(expected) = expected else { continue };
            let Accesses { vectors, scalars } = accesses(code, operation);
            let alike = !vectors.is_empty() && vectors.iter().all(|&bytes| bytes == expected);
            assert!(alike, "{operation} in {name} moves {vectors:?} bytes");
            // If the compiler splits even one pack, scalar instructions outnumber vector ones. These
            // kernels also have scalar work of their own.
            if !["add_to_table", "cross_entropy", "summarize_scores", "token_losses"]
                .contains(&name)
            {
                assert!(scalars <= vectors.len(), "{name} has {scalars} scalar {operation}");
            }
        }
        assert!(!code.contains(".local"), "{name} keeps its packs in memory");
        if name == "relu" {
            assert_eq!(
                accesses(code, "ld.global").vectors.len(),
                2,
                "relu loads what it only sets"
            );
        }
    }
}
