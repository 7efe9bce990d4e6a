//! `--config`: a TOML file whose keys are the flags' names. Its settings become flags, so the two cannot drift apart.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use devicemesh::data::read_text;
use toml::de::{DeTable, DeValue};

use super::run::{Outcome, Settings};

const MAX_MIB: u64 = 16;
/// These say what to do with a run, and are no part of it.
const NOT_SETTINGS: [&str; 3] = ["config", "dry-run", "new-data"];

/// The program's `arguments`, with flags for the settings of the config file that they do not override.
pub fn with_config(cli: &Command, mut arguments: Vec<OsString>) -> Outcome<Vec<OsString>> {
    let is_train = arguments.get(1).is_some_and(|command| command == "train");
    let Some(mut train) = cli.find_subcommand("train").filter(|_| is_train).cloned() else {
        return Ok(arguments);
    };
    train.build();

    // The parser would count `--switch=false` as giving the switch, with its conflicts and needs.
    let mut switched_off = Vec::new();
    for switch in
        train.get_arguments().filter(|flag| matches!(flag.get_action(), ArgAction::SetTrue))
    {
        let [plain, on, off] = ["", "=true", "=false"]
            .map(|end| format!("--{}{end}", switch.get_long().unwrap_or_default()));
        arguments
            .iter_mut()
            .filter(|argument| **argument == *on)
            .for_each(|argument| *argument = (&plain).into());
        switched_off.extend(arguments.extract_if(.., |argument| *argument == *off).map(|_| switch));
    }
    // What is missing so far may be in the file. Any real mistake shows again when the result is parsed.
    let given =
        train.clone().ignore_errors(true).try_get_matches_from(&arguments[1..]).unwrap_or_default();
    if let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") {
        let is_given = |flag: &&Arg| {
            given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let given = Vec::from_iter(
            train.get_arguments().filter(|flag| flag.get_id() != "help").filter(is_given),
        );
        let is_overridden = |setting: &Arg| {
            switched_off.contains(&setting)
                || given.iter().any(|flag| overrides(&train, flag, setting))
        };
        arguments.extend(flags_of(path, &train, is_overridden)?.into_iter().map(OsString::from));
    }
    Ok(arguments)
}

fn flags_of(
    path: &Path,
    train: &Command,
    is_overridden: impl Fn(&Arg) -> bool,
) -> Outcome<Vec<String>> {
    let text = read_text(path, MAX_MIB)?;
    let at = |offset: usize, fault: &str| {
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("cannot use {path:?}, line {line}: {fault}")
    };
    let table = DeTable::parse(&text)
        .map_err(|cause| at(cause.span().map_or(0, |span| span.start), cause.message()))?;

    let settings = Vec::from_iter(train.get_arguments().filter(|flag| flag.get_id() != "help"));
    let (mut flags, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in table.get_ref() {
        let (name, fault) = (key.get_ref(), |fault: &str| at(key.span().start, fault));
        let long = name.replace('_', "-");
        let is_named = |flag: &&&Arg| {
            flag.get_long()
                .into_iter()
                .chain(flag.get_all_aliases().unwrap_or_default())
                .any(|it| it == long)
        };
        let flag = settings.iter().find(is_named).filter(|flag| flag.get_id() != "config");
        let flag = *flag.ok_or_else(|| match value.get_ref() {
            DeValue::Table(_) => {
                fault(&format!("settings stand at the top, and not in a table [{name}]"))
            }
            _ => fault(&format!(
                "there is no setting {name:?}; `devicemesh train --help` has their names"
            )),
        })?;
        if seen.contains(&flag) {
            Err(fault(&format!("{name} is set twice")))?;
        }
        seen.push(flag);
        let own = match (flag.get_action(), value.get_ref()) {
            (ArgAction::SetTrue, DeValue::Boolean(is_on)) => {
                Vec::from_iter(is_on.then(|| format!("--{long}")))
            }
            (ArgAction::SetTrue, _) => Err(fault(&format!("{name} is true or false")))?,
            (_, value) => {
                let values =
                    values_of(flag, value).map_err(|cause| fault(&format!("{name} {cause}")))?;
                values.iter().map(|value| format!("--{long}={value}")).collect()
            }
        };
        check(train, &own).map_err(|cause| fault(&cause))?;
        if !is_overridden(flag) {
            flags.extend(own);
        }
    }
    Ok(flags)
}

/// Whether a flag that was given takes the place of a setting.
fn overrides(train: &Command, given: &Arg, setting: &Arg) -> bool {
    let excludes = |one, other| train.get_arg_conflicts_with(one).contains(&other);
    given == setting
        || excludes(given, setting)
        || excludes(setting, given)
        || (given.get_id() == "epochs" && setting.get_id() == "steps")
}

/// What would follow the flag, once for each time that it is given.
fn values_of(flag: &Arg, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let single = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|cause| format!("is unusable: {cause}")),
        DeValue::Float(number) => Ok(number.as_str().into()),
        other => Err(format!("cannot have the type {}", other.type_str())),
    };
    match (flag.get_action(), value) {
        (ArgAction::Append, DeValue::Array(list)) => {
            list.iter().map(|it| single(it.get_ref())).collect()
        }
        (_, DeValue::Array(list)) if ["betas", "mesh"].contains(&flag.get_id().as_str()) => {
            Ok(vec![
                list.iter()
                    .map(|it| single(it.get_ref()))
                    .collect::<Result<Vec<_>, _>>()?
                    .join(","),
            ])
        }
        _ => Ok(vec![single(value)?]),
    }
}

/// Parses one setting's flags alone, so that an error can name their line.
fn check(train: &Command, flags: &[String]) -> Result<(), String> {
    match train.clone().no_binary_name(true).try_get_matches_from(flags) {
        Err(cause) if cause.kind() != ErrorKind::MissingRequiredArgument => {
            let text = cause.to_string();
            let lines =
                text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
            Err(Vec::from_iter(lines.map(str::trim)).join(" "))
        }
        _ => Ok(()),
    }
}

/// The settings that a checkpoint records. Numbers have one spelling, and a switch that is off is left out.
pub fn settings(cli: &Command, matches: &ArgMatches) -> Settings {
    let Some((train, matches)) =
        cli.find_subcommand("train").zip(matches.subcommand_matches("train"))
    else {
        return Settings::new();
    };
    let setting = |flag: &Arg| {
        let name = flag.get_long().filter(|name| !NOT_SETTINGS.contains(name))?;
        let values = matches.try_get_raw(flag.get_id().as_str()).ok()??.map(|value| {
            let text = value.to_string_lossy();
            let spell =
                |part: &str| part.parse::<f64>().map_or(part.into(), |number| number.to_string());
            Vec::from_iter(text.split(',').map(spell)).join(",")
        });
        Some((name.into(), Vec::from_iter(values).join(" "))).filter(|(_, value)| value != "false")
    };
    train.get_arguments().filter_map(setting).collect()
}
