//! Files as data sets, and dealing those out.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use devicemesh::data::{Sampler, SamplerConfig, Tail};
use devicemesh::train::{DataConfig, Dataset, Loader, ModelFolder, Sample, write_token_file};
use devicemesh::{DeviceMesh, Result, World};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::chat::{Workplace, recorded};
use crate::common::{Outcome, cases, on_threads};

fn mesh(world: &World) -> Result<DeviceMesh> {
    DeviceMesh::from_layout(world, "cpu", devicemesh::mesh::Layout::new([world.size()])?)
}

impl Workplace {
    fn open_on(&self, mesh: &DeviceMesh, files: &[PathBuf], config: DataConfig) -> Result<Dataset> {
        Dataset::open(
            mesh,
            files,
            &ModelFolder::open(self.path("model"))?,
            &config.cache(self.path("cache")),
        )
    }

    fn open(&self, file: &Path, config: DataConfig) -> Result<Dataset> {
        on_threads(1, |world| Ok(self.open_on(&mesh(world)?, &[file.into()], config.clone())))
            .remove(0)
    }

    fn samples(&self, file: &Path, config: DataConfig) -> Result<Vec<Sample>> {
        let data = self.open(file, config)?;
        (0..data.samples()).map(|index| data.sample(index)).collect()
    }

    #[track_caller]
    fn assert_refused(&self, name: &str, contents: impl AsRef<[u8]>, words: &str) {
        let refusal = self
            .samples(&self.write(name, contents), DataConfig::default().seq_len(8))
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(name) && refusal.contains(words), "{refusal}");
    }
}

fn tokens(samples: &[Sample]) -> Vec<u32> {
    samples.iter().flat_map(|sample| &sample.sequences).flat_map(|it| it.tokens.clone()).collect()
}

fn bare(tokens: impl IntoIterator<Item = u16>) -> Vec<u8> {
    tokens.into_iter().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn records_are_the_same_however_they_are_saved() -> Outcome {
    let (place, usual) = (Workplace::new()?, DataConfig::default);
    let lines = place.read("chats.jsonl");
    let records = Value::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    let files = [
        place.write("windows.JSONL", format!("\u{feff}{}", lines.replace('\n', "\r\n\r\n"))),
        place.write("joined.jsonl", lines.trim_end().replace('\n', "\n\u{feff}")),
        place.write("array.json", format!("{records:#}")),
        place.write("lines.json", &lines),
        place.write(
            "gaps.jsonl",
            lines.replace(r#""messages""#, r#""NaN \"": NaN, "tools": NaN, "messages""#),
        ),
        place.write("unnamed", records.to_string()),
        recorded("snappy.parquet"),
        recorded("zstd.parquet"),
    ];
    let clean = place.samples(&place.path("chats.jsonl"), usual())?;
    assert_eq!(clean.len(), 13);
    for file in files {
        assert_eq!(place.samples(&file, usual())?, clean, "{file:?}");
        // Checkpoints keep this number.
        assert_eq!(
            place.open(&file, usual())?.fingerprint(),
            17_278_245_499_959_237_386,
            "{file:?}"
        );
    }
    Ok(())
}

#[test]
fn a_bad_record_is_named_with_its_file_its_line_and_the_cause() -> Outcome {
    let place = Workplace::new()?;
    let faults = [
        (
            r#"{"text": "a", }"#,
            "line 3: the record is not valid JSON: trailing comma, at line 3, column 15",
        ),
        (r#"{"text": "a""#, "line 3: the record is not valid JSON: expected `,` or `}`, at line 4"),
        (r#""text""#, r#"line 3: '"' stands where a record"#),
        (r#"{"txt": "a"}"#, r#"line 3: a record needs "messages""#),
        (r#"{"text": 4}"#, r#"line 3: "text" is a number"#),
        (
            r#"{"prompt": "a", "completion": null}"#,
            r#"line 3: it has a "prompt" and no "completion""#,
        ),
        (r#"{"messages": "[]"}"#, r#"line 3: "messages" is a text, and not a list"#),
        (r#"{"messages": [{"role": "user", "content": "a"}]}"#, "line 3: it has no assistant turn"),
        (
            r#"{"messages": [{"role": "owl", "content": "a"}]}"#,
            r#"turn 1 of "messages": the role "owl""#,
        ),
        (r#"{"messages": [{"role": "user"}]}"#, r#""content" is missing"#),
        (
            r#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#,
            "which is not text",
        ),
    ];
    for (record, words) in faults {
        place.assert_refused(
            "bad.jsonl",
            format!("{{\"text\": \"a\"}}\n\n{record}\n{{\"text\": 1}}"),
            words,
        );
    }
    place.assert_refused("bad.jsonl", "\n", "it has no records");
    place.assert_refused("bad.jsonl", b"{\"text\": \"caf\xe9\"}", "must be in UTF-8");
    place.assert_refused("bad.jsonl", b"\xff\xfe{\0", "must be JSON in UTF-8");
    place.assert_refused(
        "bad.json",
        "[\n{\"text\": \"a\"}",
        "line 2: the file ends where the array's",
    );
    place.assert_refused("bad.csv", "text\na", "convert it to JSON Lines");
    let parquet = fs::read(recorded("snappy.parquet"))?;
    place.assert_refused("bad.parquet", &parquet[..parquet.len() / 2], "Parquet");
    assert!(
        fs::read_dir(place.path("cache"))?
            .flatten()
            .all(|file| file.path().extension().unwrap() == "lock")
    );
    Ok(())
}

#[test]
fn a_damaged_file_is_read_or_named() -> Outcome {
    let (place, mut chance) = (Workplace::new()?, Xoshiro256PlusPlus::seed_from_u64(0));
    for name in ["chats.jsonl", "snappy.parquet", "zstd.parquet"] {
        let mut refused = 0;
        for case in 0..cases(20) {
            let mut bytes = fs::read(recorded(name))?;
            for _ in 0..chance.random_range(1..4) {
                let at = chance.random_range(0..bytes.len());
                bytes[at] = chance.random();
            }
            if let Err(refusal) =
                place.samples(&place.write(&format!("{case}-{name}"), bytes), DataConfig::default())
            {
                assert!(refusal.to_string().contains(name), "{refusal}");
                refused += 1;
            }
        }
        assert!(refused > 0, "{name}");
    }
    Ok(())
}

#[test]
fn ranks_share_one_scan_which_lasts_until_the_file_or_the_template_changes() -> Outcome {
    let (place, config) = (Workplace::new()?, DataConfig::default());
    let (file, config) = (place.path("chats.jsonl"), config.cache(place.path("cache")));
    let scans = || {
        let scanned = on_threads(3, |_| {
            let mut last = None;
            Dataset::scan([&file], &ModelFolder::open(place.path("model"))?, &config, |it| {
                last = it.done
            })?;
            Ok(last.inspect(|done| assert!(*done > 0.99)))
        });
        scanned.iter().flatten().count()
    };
    assert_eq!([scans(), scans()], [1, 0]);
    let scan = fs::read_dir(place.path("cache"))?
        .flatten()
        .find(|it| it.path().extension().unwrap() == "scan");
    File::options().write(true).open(scan.unwrap().path())?.set_len(100)?;
    assert_eq!(scans(), 1);
    place.write("chats.jsonl", place.read("chats.jsonl").repeat(2));
    assert_eq!([scans(), place.open(&file, config.clone())?.samples()], [1, 26]);
    place.write(
        "model/chat_template.jinja",
        format!("a{}", place.read("model/chat_template.jinja")),
    );
    assert_eq!([scans(), scans()], [1, 0]);
    Ok(())
}

#[test]
fn long_samples_are_cut_and_counted() -> Outcome {
    let place = Workplace::new()?;
    let pair = |prompt: usize, completion: usize| {
        format!(
            "{}\n",
            json!({"prompt": " mesh".repeat(prompt), "completion": " rank".repeat(completion)})
        )
    };
    let file = place.write("pairs.jsonl", [pair(2, 3), pair(5, 3), pair(6, 3)].concat());
    let config = DataConfig::default().seq_len(6);
    let summary = place.open(&file, config.clone())?.summary()?;
    assert_eq!((summary.cut, summary.untrained, summary.tokens), (2, 1, 12));
    let samples = place.samples(&file, config)?;
    assert_eq!(
        Vec::from_iter(
            samples.iter().map(|it| Sample::pack(std::slice::from_ref(it)).trained_tokens())
        ),
        [4, 1, 0]
    );
    Ok(())
}

#[test]
fn a_token_file_has_the_tokens_of_its_documents_even_of_those_that_are_read_in_pieces() -> Outcome {
    let place = Workplace::new()?;
    place.copy_folder("llama2")?;
    let prose =
        (0..9000).map(|at: usize| ["a mesh of", " ranks\n", "\n网格🦉  ", "step"][at * at / 7 % 4]);
    let text = String::from_iter(prose).repeat(2);
    let saved = place.write("long.txt", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let records = place.write("two.jsonl", r#"{"text": "a mesh"} {"text": "of"}"#);
    for name in ["model", "llama2"] {
        let (tokenizer, out) =
            (ModelFolder::open(place.path(name))?.tokenizer()?, place.path(&format!("{name}.bin")));
        let count = write_token_file(&out, [&saved, &records], &tokenizer, |_| ())?;
        let document = |text| {
            [tokenizer.encode_beginning(text).unwrap(), vec![tokenizer.end_token().unwrap()]]
                .concat()
        };
        let expected = [&*text, "a mesh", "of"].map(document).concat();
        let header = [20_240_520, 1, count as u32].map(u32::to_le_bytes).concat();
        let bytes =
            [header, vec![0; 1012], bare(expected.iter().map(|&token| token as u16))].concat();
        assert!(fs::read(&out)? == bytes, "{name}");

        let refusal =
            |out, file| write_token_file(out, [file], &tokenizer, |_| ()).unwrap_err().to_string();
        assert!(refusal(out, records.clone()).contains("is there already"));
        assert!(
            refusal(place.path("no.bin"), place.path("chats.jsonl"))
                .contains("line 1: it is a chat")
        );
    }
    assert!(
        !fs::read_dir(place.path(""))?
            .flatten()
            .any(|file| file.file_name().to_string_lossy().starts_with("no."))
    );
    Ok(())
}

#[test]
fn token_files_of_llm_c_and_nanogpt_are_read_or_their_fault_is_named() -> Outcome {
    let (place, ids) = (Workplace::new()?, 100..203_u16);
    let header = |words: [u32; 3]| [words.map(u32::to_le_bytes).concat(), vec![0; 1012]].concat();
    let wide = Vec::from_iter(ids.clone().flat_map(|id| u32::from(id).to_le_bytes()));
    let files = [
        bare(ids.clone()),
        [header([20_240_520, 1, 103]), bare(ids.clone())].concat(),
        [header([20_240_801, 7, 103]), wide.clone()].concat(),
    ];
    for bytes in &files {
        let samples =
            place.samples(&place.write("tokens.bin", bytes), DataConfig::default().seq_len(10))?;
        assert_eq!(tokens(&samples), Vec::from_iter(100..200));
    }
    place.assert_refused("bad.bin", &files[1][..1100], "its header announces 103");
    place.assert_refused("bad.bin", &files[0][..21], "cut short");
    place.assert_refused("bad.bin", wide, "seem to have 32 bits");
    place.assert_refused("bad.bin", bare(300..400), "its token 7 is 307, but the model has 307");
    place.assert_refused("bad.bin", "", "it has 0 tokens");

    File::create(place.path("sparse.bin"))?.set_len(64 << 30)?;
    let data = place.open(&place.path("sparse.bin"), DataConfig::default())?;
    assert_eq!((data.samples(), tokens(&[data.sample((1 << 28) - 1)?])), (1 << 28, vec![0; 128]));
    Ok(())
}

/// For each of some batches, each rank's samples.
fn dealt(
    place: &Workplace,
    ranks: usize,
    files: &[PathBuf],
    config: &DataConfig,
    batch: usize,
) -> Vec<Vec<Vec<Sample>>> {
    let mut shares = on_threads(ranks, |world| {
        let mesh = mesh(world)?;
        let data = place.open_on(&mesh, files, config.clone())?;
        let mut loader =
            Loader::new(&mesh, &data, batch, SamplerConfig::default())?.microbatches(2);
        (0..6).map(|_| Ok(loader.next_share()?.microbatches.concat())).collect::<Outcome<Vec<_>>>()
    });
    (0..6).map(|_| shares.iter_mut().map(|rank| rank.remove(0)).collect()).collect()
}

#[test]
fn a_batch_is_the_same_on_any_mesh_and_ranks_get_about_equal_work() -> Outcome {
    let (place, config) = (Workplace::new()?, DataConfig::default());
    let files = [place.path("chats.jsonl"), recorded("zstd.parquet")];
    let sorted = |batch: &[Vec<Sample>]| {
        let mut samples = batch.concat();
        samples.sort_by_key(|sample| sample.index);
        samples
    };
    for (alone, shared) in
        dealt(&place, 1, &files, &config, 13).iter().zip(dealt(&place, 3, &files, &config, 13))
    {
        assert_eq!((sorted(alone), alone[0].len()), (sorted(&shared), 13));
        let work = Vec::from_iter(shared.iter().map(|samples| tokens(samples).len()));
        assert!(work.iter().all(|&own| own * 3 * 10 < work.iter().sum::<usize>() * 12), "{work:?}");
    }
    Ok(())
}

#[test]
fn files_are_mixed_by_weight_and_each_is_used_up_before_it_starts_over() -> Outcome {
    let place = Workplace::new()?;
    let files = [place.write("small.bin", bare(0..12)), place.write("large.bin", bare(100..300))];
    let config = DataConfig::default().seq_len(2).weights([3.0, 1.0]);
    let mut times = [0; 106];
    for batch in dealt(&place, 2, &files, &config, 8) {
        batch.concat().iter().for_each(|sample| times[sample.index] += 1);
        assert_eq!(batch.concat().iter().filter(|sample| sample.index < 6).count(), 6);
    }
    assert_eq!((&times[..6], times[6..].iter().max()), (&[6; 6][..], Some(&1)));
    Ok(())
}

#[test]
fn ranks_with_different_data_are_told() -> Outcome {
    let place = Workplace::new()?;
    let files = [place.write("0.bin", bare(0..300)), place.write("1.bin", bare(1..301))];
    let open = |world: &World| {
        Ok(place.open_on(&mesh(world)?, &files[world.rank()..][..1], DataConfig::default()))
    };
    assert!(
        on_threads(2, open)
            .into_iter()
            .all(|it| it.unwrap_err().to_string().contains("differ: rank 0 has"))
    );
    Ok(())
}

#[test]
fn a_sampler_knows_how_many_batches_are_left_of_its_epochs() {
    on_threads(1, |world| {
        for (tail, all) in [(Tail::Fill, 8), (Tail::Short, 9), (Tail::Drop, 6)] {
            let mut sampler =
                Sampler::new(&mesh(world)?, 10, 4, SamplerConfig::default().tail(tail))?;
            for left in (0..=all).rev() {
                assert_eq!(sampler.batches_until(3), left, "{tail:?}");
                sampler.next_batch();
            }
        }
        Ok(())
    });
}

#[test]
fn with_other_weights_each_file_goes_on_with_its_next_sample() -> Outcome {
    let place = Workplace::new()?;
    let files = [place.write("a.bin", bare(0..100)), place.write("b.bin", bare(100..200))];
    on_threads(1, |world| {
        let (mesh, mut taken) = (mesh(world)?, Vec::new());
        let mut earlier: Option<Loader> = None;
        for weights in [[3.0, 1.0], [1.0, 3.0], [1.0, 1.0]] {
            let data =
                place.open_on(&mesh, &files, DataConfig::default().seq_len(2).weights(weights))?;
            let mut loader = Loader::new(&mesh, &data, 8, SamplerConfig::default().in_order())?;
            if let Some(mut earlier) = earlier {
                *loader.sampler() = earlier.sampler().clone();
                loader.resume_mix(&earlier.drawn().unwrap())?;
            }
            taken.extend(
                loader.next_share()?.microbatches.concat().iter().map(|sample| sample.index),
            );
            earlier = Some(loader);
        }
        taken.sort_unstable();
        assert_eq!(taken, Vec::from_iter((0..12).chain(50..62)));
        Ok(())
    });
    Ok(())
}
