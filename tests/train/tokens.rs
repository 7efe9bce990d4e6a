//! Records as tokens and masks.

use std::fs;

use devicemesh::train::{ModelFolder, Sequence, Tokenizer};
use serde_json::json;

use super::chat::{Workplace, expected, recorded};
use crate::common::Outcome;

fn tokenizer(place: &Workplace, folder: &str) -> devicemesh::Result<Tokenizer> {
    ModelFolder::open(place.path(folder))?.tokenizer()
}

/// The text of each sequence, with its trained tokens in brackets.
fn shown(tokenizer: &Tokenizer, record: serde_json::Value) -> Outcome<Vec<String>> {
    let show = |sequence: &Sequence| {
        let marked = Vec::from_iter(sequence.tokens.iter().zip(&sequence.trained));
        let runs = marked.chunk_by(|a, b| a.1 == b.1).map(|run| {
            let text =
                tokenizer.decode(&Vec::from_iter(run.iter().map(|(token, _)| **token))).unwrap();
            if *run[0].1 { format!("[{text}]") } else { text }
        });
        runs.collect()
    };
    Ok(tokenizer.encode_record(&record.to_string())?.iter().map(show).collect())
}

/// Between them, the cases have tokens that only `tokenizer_config.json` adds, and both values of `legacy`.
#[test]
fn chats_have_the_tokens_and_masks_of_transformers() -> Outcome {
    type Labelled = (Vec<u32>, Vec<i64>);

    for (folder, template, file, chats) in
        expected::<Vec<(String, String, String, Vec<Vec<Labelled>>)>>("tokens")
    {
        let place = Workplace::new()?;
        place.copy_folder(&folder)?;
        fs::copy(recorded(&template), place.path(&folder).join("chat_template.jinja"))?;
        let tokenizer = tokenizer(&place, &folder)?;
        for (record, expected) in fs::read_to_string(recorded(&file))?.lines().zip(chats) {
            let found = tokenizer.encode_record(record)?.into_iter().map(
                |Sequence { tokens, trained, .. }| {
                    let label =
                        |(&token, is_trained)| if is_trained { i64::from(token) } else { -100 };
                    (tokens.clone(), tokens.iter().zip(trained).map(label).collect())
                },
            );
            assert_eq!(
                Vec::<Labelled>::from_iter(found),
                expected,
                "{folder}, {template}: {record}"
            );
        }
    }
    Ok(())
}

#[test]
fn every_form_of_a_chat_gives_the_same_sequence() -> Outcome {
    let tokenizer = tokenizer(&Workplace::new()?, "model")?;
    let [user, assistant] = [
        json!({"role": "user", "content": "a\n\nmesh"}),
        json!({"role": "assistant", "content": "of ranks"}),
    ];
    let parts = json!([{"type": "text", "text": "a\n\n"}, {"type": "text", "text": "mesh"}]);
    let forms = [
        json!({"messages": [user, assistant], "prompt": "ignored", "text": "ignored", "id": [1]}),
        json!({"messages": [{"role": "user", "content": parts, "name": null}, assistant, user]}),
        json!({"conversations": [{"from": "human", "value": "a\n\nmesh"}, {"from": "GPT ", "value": "of ranks"}]}),
        json!({"messages": null, "conversations": [user, assistant]}),
        json!({"prompt": [user], "completion": [assistant]}),
        json!({"instruction": "a", "input": "mesh", "output": "of ranks", "text": "ignored"}),
        json!({"instruction": "a\n\nmesh", "input": "", "output": "of ranks"}),
    ];
    for form in forms {
        let expected = "<start>\n<turn>user\na\n\nmesh<end>\n<turn>assistant\n[of ranks<end>\n]";
        assert_eq!(shown(&tokenizer, form.clone())?, [expected], "{form}");
    }
    let only_the_last =
        shown(&tokenizer, json!({"prompt": [user, assistant, user], "completion": "so"}))?;
    let [bad, good] = [0, 1].map(|weight| json!({"role": "assistant", "content": (["of ranks", "so"][weight]), "weight": weight}));
    assert_eq!(shown(&tokenizer, json!({"messages": [user, bad, user, good]}))?, only_the_last);
    assert_eq!(only_the_last[0].split_once('[').unwrap().1, "so<end>\n]");
    Ok(())
}

#[test]
fn a_document_gets_its_special_tokens_once_and_a_token_across_the_prompts_end_is_trained() -> Outcome
{
    let place = Workplace::new()?;
    place.copy_folder("llama2")?;
    let [bytes, pieces] = [tokenizer(&place, "model")?, tokenizer(&place, "llama2")?];
    assert_eq!(
        shown(&bytes, json!({"prompt": "a rank ", "completion": "mesh"}))?,
        ["a rank[ mesh<end>]"]
    );
    assert_eq!(shown(&bytes, json!({"text": "a mesh<end>"}))?, ["a[ mesh<end>]"]);
    assert_eq!(shown(&pieces, json!({"text": "a mesh"}))?, ["<s>[ a mesh</s>]"]);
    assert_eq!(shown(&pieces, json!({"text": "<s> a mesh"}))?, ["<s>[ a mesh</s>]"]);
    Ok(())
}

#[test]
fn a_template_or_a_setting_that_cannot_be_followed_is_named() -> Outcome {
    let place = Workplace::new()?;
    let chat = json!({"instruction": "a", "output": "b"}).to_string();
    let templates = [
        ("{{ raise_exception('no owls') }}", "no owls"),
        ("{% for %}", "chat template is unusable"),
        ("{{ messages[-1].content }}", "turn 2 does not continue its own prompt"),
    ];
    for (template, words) in templates {
        place.write("model/chat_template.jinja", template);
        let refusal = tokenizer(&place, "model")?.encode_record(&chat).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    fs::remove_file(place.path("model/chat_template.jinja"))?;
    let refusal = tokenizer(&place, "model")?.encode_record(&chat).unwrap_err().to_string();
    assert!(refusal.contains("has no chat template"), "{refusal}");

    let added = |id: usize| json!({"added_tokens_decoder": {id.to_string(): {"content": "<new>", "special": true}}});
    let first_free = tokenizer(&place, "model")?.encode("<start>")?[0];
    place.edit("model/tokenizer_config.json", added(first_free as usize));
    assert_eq!(tokenizer(&place, "model")?.encode("<new>")?, [first_free]);
    place.edit("model/tokenizer_config.json", added(1000));
    let refusal = tokenizer(&place, "model").unwrap_err().to_string();
    assert!(refusal.contains(r#"added_tokens_decoder gives "<new>" the id 1000"#), "{refusal}");
    Ok(())
}

#[test]
fn a_turn_that_the_template_would_drop_is_refused_and_tools_may_be_a_text() -> Outcome {
    let place = Workplace::new()?;
    let mut record: serde_json::Value = fs::read_to_string(recorded("tools.jsonl"))?.parse()?;
    let encode =
        |record: &serde_json::Value| tokenizer(&place, "model")?.encode_record(&record.to_string());
    assert!(encode(&record).unwrap_err().to_string().contains("turn 2 has tool_calls"));
    place.write(
        "model/chat_template.jinja",
        "{% for it in messages if it.role != 'tool' %}{{ it.tool_calls }}.{% endfor %}",
    );
    assert!(encode(&record).unwrap_err().to_string().contains("turn 3 has a role"));

    fs::copy(recorded("thinking.jinja"), place.path("model/chat_template.jinja"))?;
    let as_a_list = encode(&record)?;
    record["tools"] = record["tools"].to_string().into();
    assert_eq!(encode(&record)?, as_a_list);
    Ok(())
}

#[test]
fn the_tokenizers_class_counts_for_llamas_alone() -> Outcome {
    let place = Workplace::new()?;
    place.copy_folder("llama2")?;
    let after_start =
        || Ok::<_, devicemesh::Error>(tokenizer(&place, "llama2")?.encode("<s>a")?[1..].to_vec());
    let spaced = tokenizer(&place, "llama2")?.encode("a")?;
    assert_ne!(after_start()?, spaced);
    place.edit("llama2/config.json", json!({"model_type": "mistral"}));
    assert_eq!(after_start()?, spaced);

    let plain = tokenizer(&place, "model")?.encode("a mesh")?;
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true});
    place.edit("model/tokenizer.json", json!({"pre_tokenizer": bytes}));
    assert_ne!(tokenizer(&place, "model")?.encode("a mesh")?, plain);
    place.edit("model/tokenizer_config.json", json!({"tokenizer_class": "GPT2Tokenizer"}));
    assert_eq!(tokenizer(&place, "model")?.encode("a mesh")?, plain);
    Ok(())
}

#[test]
fn special_tokens_that_only_the_config_has_get_the_ids_that_transformers_gives() -> Outcome {
    let place = Workplace::new()?;
    let tokens =
        json!({"cls_token": "<C>", "mask_token": "<M>", "pad_token": "<P>", "unk_token": "<U>"});
    place.edit("model/tokenizer_config.json", tokens);
    place.edit("model/config.json", json!({"vocab_size": 302}));
    assert_eq!(tokenizer(&place, "model")?.encode("<U><P><C><M>")?, [298, 299, 300, 301]);
    Ok(())
}
