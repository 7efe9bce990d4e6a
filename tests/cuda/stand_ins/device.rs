//! What opening a GPU sets up, and how clipping and saving avoid stopping for it.

use std::collections::VecDeque;
use std::fs;

use devicemesh::checkpoint::Export;
use devicemesh::model::{Init, Units};
use devicemesh::nn::{Embedding, Linear, Loss, Matrix, Tokens};
use devicemesh::optim::{AdamW, AdamWConfig, Sgd, SgdConfig};
use devicemesh::{
    Buffer, DType, DataParallel, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, Optimizer, ReduceOp,
};

use super::calls::{count, during, logged};
use crate::common::{assert_error, job_with};
use crate::training::support::Strategy;

fn a_step_that_defers_its_clip_never_stops(strategy: impl Strategy) {
    logged(2, |world| {
        let mesh = DeviceMesh::new("cuda", [2], ["shard"])?;
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let table = Embedding::new(&mut units, unit, "table", [3, 8], Init::Constant(1.0));
        let linear = Linear::new(&mut units, unit, "linear", 8, 8);
        let x = Matrix::from_slice(mesh.device(), [70, 8], &[0.5; 560])?;
        let loss = Loss::mean_squared_error(
            &x,
            &Matrix::from_slice(mesh.device(), [70, 8], &[0.0; 560])?,
        )?;
        let batches =
            [1, 3].map(|kinds| Tokens::new(mesh.device(), (0..70).map(|row| row % kinds)).unwrap());

        for counts in [false, true] {
            let model = if counts { strategy.with_count() } else { strategy }
                .build(&mesh, units.clone())?;
            let mut optimizer: Box<dyn Optimizer> = match counts {
                true => Box::new(Sgd::new(&model, 0.1, SgdConfig::default())?),
                false => Box::new(AdamW::new(&model, 0.1, AdamWConfig::default())?),
            };
            let backward = |tokens: &Tokens| {
                model.backward(unit, |_, grads| {
                    linear.backward_params(grads, &x, loss.gradient())?;
                    table.backward(grads, tokens, loss.gradient())
                })?;
                if counts { model.count_samples(70) } else { Ok(()) }
            };
            // Each norm outlives the next step.
            let mut norms = VecDeque::new();
            let mut step = |tokens: &Tokens| {
                backward(tokens)?;
                norms.truncate(1);
                norms.push_front(model.clip_grad_norm_deferred(0.01)?);
                optimizer.step(&model)
            };
            (0..2).try_for_each(|_| step(&batches[0]))?;
            // So that a wait for those steps is over at the first query, and any other wait shows.
            mesh.device().synchronize()?;
            let (_, steady) = during(world, || step(&batches[1]))?;
            let (_, eager) = during(world, || {
                backward(&batches[1])?;
                model.clip_grad_norm(0.01).and_then(|_| optimizer.step(&model))
            })?;

            let stops = |call: &&String| {
                ["Alloc", "Free", "Synchronize", "Query", "DtoH"]
                    .iter()
                    .any(|word| call.contains(word))
            };
            // It asks whether the step before was skipped, and queues the copy that the next will ask about.
            let (stops, expected) =
                (steady.iter().filter(stops), ["cuEventQuery", "cuMemcpyDtoHAsync"]);
            assert_eq!(Vec::from_iter(stops), expected, "{steady:?}");
            assert_eq!(count(&eager, "cuMemcpyDtoHAsync"), 1);
            // The gradient is read once for its norm and once by the optimizer.
            let passes = ["sum_squares", if counts { "sgd" } else { "adamw" }, "scale"];
            assert_eq!(passes.map(|kernel| count(&steady, kernel)), [1, 1, 0]);
            assert!(norms[1].value()? > 0.01);
        }
        Ok(())
    });
}

gpu_tests! {
    fn under_hsdp_a_step_that_defers_its_clip_never_stops() {
        a_step_that_defers_its_clip_never_stops(HsdpConfig::default());
    }

    fn under_ddp_a_step_that_defers_its_clip_never_stops() {
        a_step_that_defers_its_clip_never_stops(DdpConfig::default());
    }

    fn a_save_reads_its_weights_through_pinned_memory() {
        logged(1, |world| {
            let folder = tempfile::tempdir()?;
            let save = |device: &str| {
                let mut units = Units::new();
                let unit = units.add_unit("only");
                // Three whole pieces, and a part of one.
                units.add_param(unit, "weight", [400_000], Init::Uniform { bound: 1.0 });
                let model = Hsdp::new(&DeviceMesh::new(device, [1], ["shard"])?, units, HsdpConfig::default().seed(1))?;
                during(world, || Export::new(folder.path().join(device), DType::F32).save(&model))
            };
            let (_, (_, calls)) = (save("cpu")?, save("cuda")?);
            // Each copy to pageable memory has its synchronization.
            assert_eq!(count(&calls, "cuMemcpyDtoHAsync"), 4 + count(&calls, "cuStreamSynchronize"));
            let mut compared = 0;
            for file in fs::read_dir(folder.path().join("cpu"))? {
                let name = file?.file_name();
                if name.to_string_lossy().ends_with(".safetensors") {
                    let [cpu, gpu] = ["cpu", "cuda"].map(|device| fs::read(folder.path().join(device).join(&name)).unwrap());
                    assert!(cpu == gpu);
                    compared += cpu.len();
                }
            }
            assert!(compared > 4 * 400_000);
            Ok(())
        });
    }

    fn all_kernels_are_loaded_before_the_first_collective() {
        let calls = logged(2, |_| {
            let mesh = DeviceMesh::new("cuda", [2], ["shard"])?;
            let mut x = Matrix::from_slice(mesh.device(), [1, 1], &[1.0])?;
            mesh.group(0)?.all_reduce(&mut x, ReduceOp::Avg)?;
            Ok(Loss::mean_squared_error(&x, &x)?.value().map(drop)?)
        });
        let (before, after) = calls.split_at(calls.iter().position(|call| call == "ncclAllReduce").unwrap());
        for loading in ["nvrtcCompileProgram", "cuModuleLoadData", "cuModuleGetFunction"] {
            assert!(count(before, loading) > 0 && count(after, loading) == 0, "{loading}");
        }
        assert_eq!(["cast_f32_f32", "squared_error"].map(|kernel| count(after, kernel)), [1, 1]);
    }

    fn plain_collectives_need_neither_nvrtc_nor_cublas() {
        let missing = ["DEVICEMESH_NVRTC_LIB=/none/libnvrtc.so", "DEVICEMESH_CUBLAS_LIB=/none/libcublas.so"];
        let report = job_with(&missing, 2, |_| {
            let mesh = DeviceMesh::new("cuda", [2], ["shard"])?;
            let mut x = Matrix::from_slice(mesh.device(), [1, 1], &[1.0])?;
            mesh.group(0)?.all_reduce(&mut x, ReduceOp::Sum)?;
            assert_eq!(x.to_array()?.sum(), 2.0);
            assert_error(x.scale(2.0), devicemesh::ErrorKind::Unavailable, "NVRTC");
            Ok(())
        });
        report.result.unwrap();
    }

    fn freed_memory_stays_in_the_driver_s_pool_where_there_is_one() {
        for (pools, kept) in [("STAND_IN_MEMORY_POOLS=1", true), ("STAND_IN_MEMORY_POOLS=0", false)] {
            let report = job_with(&[pools], 1, |_| {
                let mesh = DeviceMesh::new("cuda", [1], ["shard"])?;
                let stream = mesh.device().cuda_stream()?;
                drop(Buffer::zeros(mesh.device(), DType::U8, 1 << 20)?);
                stream.synchronize()?;
                let (free, total) = stream.context().mem_get_info()?;
                assert_eq!(total - free >= 1 << 20, kept);
                Ok(())
            });
            report.result.unwrap();
        }
    }
}
