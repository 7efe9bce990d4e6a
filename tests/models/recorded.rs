//! Each architecture against what `transformers` made of it.

use devicemesh::models::{Decoder, DecoderConfig, PackedBatch};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{Buffer, DType, DataParallel, DeviceMesh, HsdpConfig, Optimizer, ReduceOp};

use super::{load, small, story, tokens};
use crate::common::llama::{assert_as_recorded, expected};
use crate::common::{Outcome, device};
use crate::training::support::{Strategy, fine, on_mesh, weights};

const WINDOW: usize = 17;
const BATCH: usize = 7;

/// Eight steps, in which the last rank has no data.
fn assert_trains(
    mesh: &DeviceMesh,
    strategy: impl Strategy,
    name: &str,
    recomputed: usize,
) -> Outcome {
    let (decoder, model) = load(mesh, strategy, name)?;
    let (decoder, tokens) = (decoder.recompute(recomputed), tokens());
    let continued: Vec<u32> = expected(&format!("/continued/{name}"));
    assert_eq!(decoder.generate(&model, &tokens[..6], continued.len(), &[])?, continued);

    let (mut optimizer, mut steps) =
        (AdamW::new(&model, 0.01, AdamWConfig::default())?, Vec::new());
    for (step, windows) in (1..=8).zip(tokens.chunks(BATCH * WINDOW)) {
        let mine = windows
            .chunks(WINDOW)
            .enumerate()
            .filter(|(index, _)| index % (mesh.size() - 1) == mesh.rank());
        let batch = PackedBatch::from_iter(mine.map(|(_, window)| window));
        let mut loss = Buffer::from_slice(mesh.device(), &[decoder.learn(&model, &batch)?.sum()?])?;
        mesh.group(0)?.all_reduce(&mut loss, ReduceOp::Sum)?;
        let mean = loss.to_vec::<f64>()?[0] / (BATCH * (WINDOW - 1)) as f64;
        steps.push([step.into(), mean, model.clip_grad_norm(1.0)?.into()]);
        optimizer.step(&model)?;
    }
    assert_as_recorded(&steps, name, 1..=8);
    Ok(())
}

macro_rules! architectures {
    ($($name:ident),+) => {$(
        #[test]
        fn $name() {
            on_mesh(&[3], |mesh| {
                assert_trains(mesh, HsdpConfig::default(), stringify!($name), 1)?;
                assert_trains(mesh, fine(), stringify!($name), 0)
            });
        }
    )+};
}

mod trains_as_under_transformers {
    use super::*;

    architectures!(tied, untied, grouped, mistral, qwen2, qwen3, smollm3);
}

#[test]
fn generating_ends_after_a_stop_token() {
    on_mesh(&[1], |mesh| {
        let ((decoder, model), continued) =
            (load(mesh, fine(), "mistral")?, expected::<Vec<u32>>("/continued/mistral"));
        let end = continued.iter().position(|&token| token != continued[0]).unwrap();
        assert_eq!(
            decoder.generate(&model, &tokens()[..6], 100, &[continued[end]])?,
            continued[..=end]
        );
        Ok(())
    });
}

#[test]
fn an_export_loads_as_the_same_model() {
    on_mesh(&[1], |mesh| {
        let (folder, source) = (tempfile::tempdir()?, crate::common::llama::recorded("qwen2"));
        let (config, (_, model)) = (DecoderConfig::open(source)?, load(mesh, fine(), "qwen2")?);
        config.export(&folder, DType::F32).save(&model)?;
        let exported = DecoderConfig::open(&folder)?;
        let other = fine().build(mesh, Decoder::new(mesh, &exported)?.1)?;
        exported.pretrained(&folder).load(&other)?;
        assert_eq!(
            (exported.architecture(), weights(&other)?),
            (config.architecture(), weights(&model)?)
        );
        Ok(())
    });
}

#[test]
fn a_model_from_scratch_starts_as_under_transformers() {
    on_mesh(&[2], |mesh| {
        let text = small(64)?.to_json(DType::F32).replacen(
            '{',
            r#"{"pad_token_id": 3, "initializer_range": 0.05,"#,
            1,
        );
        let model = HsdpConfig::default()
            .build(mesh, Decoder::new(mesh, &DecoderConfig::from_json(&text)?)?.1)?;
        for param in model.units().params() {
            let (name, values) = (param.name(), model.read(param.id())?);
            match values.ndim() {
                1 => assert!(
                    values.iter().all(|&value| value == f32::from(name.ends_with("norm.weight"))),
                    "{name}"
                ),
                _ => assert!(
                    (values.std(0.0) / 0.05 - 1.0).abs() < 0.06
                        && values.mean().unwrap().abs() < 0.005,
                    "{name}"
                ),
            }
            let zero_rows = values
                .rows()
                .into_iter()
                .enumerate()
                .filter(|(_, row)| row.iter().all(|&value| value == 0.0));
            if values.ndim() == 2 {
                assert!(
                    zero_rows
                        .map(|(index, _)| index)
                        .eq((name == "model.embed_tokens.weight").then_some(3)),
                    "{name}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn in_bf16_the_loss_stays_within_a_hundredth() {
    // The stand-ins check each load and store of a kernel, so all steps would take minutes.
    let steps = if device() == "cpu" { 200 } else { 8 };
    on_mesh(&[1], |mesh| {
        let curve = |dtype| -> Outcome<Vec<f64>> {
            let (decoder, units) = Decoder::new(mesh, &small(32)?)?;
            let model =
                HsdpConfig::default().param_dtype(dtype).divide_by_count().build(mesh, units)?;
            let (mut optimizer, story) =
                (AdamW::new(&model, 2e-3, AdamWConfig::default())?, story());
            let step = |windows: &[u32]| {
                let batch = PackedBatch::from_iter(windows.chunks(33));
                let loss = decoder.learn(&model, &batch)?.sum()? / batch.trained_tokens() as f64;
                model.clip_grad_norm(1.0)?;
                Ok(optimizer.step(&model).map(|()| loss)?)
            };
            story.chunks_exact(4 * 33).cycle().take(steps).map(step).collect()
        };
        let (wide, narrow) = (curve(DType::F32)?, curve(DType::BF16)?);
        let off = wide
            .iter()
            .zip(&narrow)
            .map(|(wide, narrow)| (narrow / wide - 1.0).abs())
            .fold(0.0, f64::max);
        eprintln!(
            "the loss goes from {} to {}, and bf16 is at most {off} off",
            wide[0],
            wide[steps - 1]
        );
        assert!(off > 0.0 && off < 0.01 && wide[steps - 1] < wide[0] - 0.3);
        Ok(())
    });
}
