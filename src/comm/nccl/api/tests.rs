//! The bindings against NVIDIA's own header and library.

use std::mem::offset_of;
use std::process::Command;
use std::{env, fs};

use super::types::{INTERNAL_ERROR, SYSTEM_ERROR, UNHANDLED_CUDA_ERROR};
use super::*;

/// The folder `nvidia` of the wheels.
fn nvidia() -> PathBuf {
    env::var_os("DEVICEMESH_TEST_NVIDIA").expect("scripts/stand-in-checks sets this").into()
}

#[test]
#[ignore = "needs NVIDIA's wheels; scripts/stand-in-checks runs it"]
fn sizes_offsets_and_values_are_the_header_s() {
    let config = Config::NON_BLOCKING;
    let mut facts = vec![
        ("sizeof(ncclConfig_t)".to_owned(), size_of::<Config>() as i64),
        ("sizeof(ncclUniqueId)".into(), size_of::<ncclUniqueId>() as i64),
        ("sizeof(ncclResult_t)".into(), size_of::<c_int>() as i64),
        ("sizeof(ncclDataType_t)".into(), size_of::<ncclDataType_t>() as i64),
        ("sizeof(ncclRedOp_t)".into(), size_of::<ncclRedOp_t>() as i64),
        ("ncclSuccess".into(), SUCCESS.into()),
        ("ncclUnhandledCudaError".into(), UNHANDLED_CUDA_ERROR.into()),
        ("ncclSystemError".into(), SYSTEM_ERROR.into()),
        ("ncclInternalError".into(), INTERNAL_ERROR.into()),
        ("ncclInProgress".into(), IN_PROGRESS.into()),
        ("NCCL_VERSION(2, 27, 0)".into(), OLDEST.0.into()),
    ];
    macro_rules! fields {
        ($($field:ident)+) => {$(
            let name = stringify!($field);
            facts.push((format!("offsetof(ncclConfig_t, {name})"), offset_of!(Config, $field) as i64));
            facts.push((format!("sizeof(config.{name})"), size_of_val(&config.$field) as i64));
            facts.push((format!("config.{name}"), config.$field as i64));
        )+};
    }
    fields!(size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare trafficClass);
    fields!(commName collnetEnable CTAPolicy shrinkShare nvlsCTAs nChannelsPerNetPeer nvlinkCentricSched);
    let (dtypes, ops) = {
        use {DType::*, ReduceOp::*};
        ([F32, F64, BF16, F16, I32, I64, U8], [Sum, Avg, Product, Min, Max])
    };
    let type_names = "Float32 Float64 Bfloat16 Float16 Int32 Int64 Uint8".split(' ');
    let values = (type_names.zip(dtypes.map(|dtype| data_type(dtype) as i64)))
        .chain("Sum Sum Prod Min Max".split(' ').zip(ops.map(|op| reduction(op) as i64)));
    facts.extend(values.map(|(name, value)| (format!("nccl{name}"), value)));

    let prints = String::from_iter(
        facts.iter().map(|(fact, _)| format!("printf(\"%ld\\n\", (long)({fact}));\n")),
    );
    let source = format!(
        "#include <cstddef>\n#include <cstdio>\n#include <nccl.h>\n\
         int main() {{ ncclConfig_t config = NCCL_CONFIG_INITIALIZER; config.blocking = 0;\n{prints} }}"
    );
    let folder = tempfile::tempdir().unwrap();
    let [file, program] = ["facts.cc", "facts"].map(|name| folder.path().join(name));
    fs::write(&file, source).unwrap();
    let includes =
        ["nccl", "cu13"].map(|wheel| format!("-I{}/{wheel}/include", nvidia().display()));
    assert!(
        Command::new("g++")
            .args(includes)
            .arg(file)
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    let theirs = String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap();
    assert_eq!(theirs.lines().count(), facts.len());
    for ((fact, ours), theirs) in facts.iter().zip(theirs.lines()) {
        assert_eq!(ours.to_string(), theirs, "{fact}");
    }
}

#[test]
#[ignore = "needs NVIDIA's wheels; scripts/stand-in-checks runs it"]
fn the_real_library_has_every_function() {
    let api = Api::get().unwrap();
    assert!(api.path.starts_with(nvidia()), "{:?}", api.path);
    assert_eq!(api.version.to_string(), "2.28.9");
    assert!(api.error(5, "start", 1).to_string().starts_with("NCCL cannot start: invalid usage"));
}
