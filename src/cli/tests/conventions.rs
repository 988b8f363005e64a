//! What holds for every command, so that a new one cannot forget it.

use std::any::TypeId;

use clap::{CommandFactory, Parser};

use crate::cli::Command;
use crate::cli::path::ClusterPath;

/// The commands that do something, and are not only a group of others.
fn commands() -> Vec<clap::Command> {
    let (mut program, mut found) = (Command::command(), Vec::new());
    program.build();
    let mut ahead = vec![program];
    while let Some(command) = ahead.pop() {
        ahead.extend(command.get_subcommands().filter(|inner| inner.get_name() != "help").cloned());
        if !command.is_subcommand_required_set() {
            found.push(command);
        }
    }
    found
}

fn name(command: &clap::Command) -> &str {
    command.get_bin_name().unwrap()
}

#[test]
fn every_command_has_examples_that_it_accepts() {
    for command in commands() {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  ")).collect();
        assert!(examples.iter().any(|example| example.contains(name(&command))), "{}", name(&command));
        for example in examples {
            // Up to a remark, a pipe or a redirection.
            let words = example.trim_start_matches("sudo ").split(' ');
            let words = words.take_while(|word| !word.is_empty() && !word.starts_with(['|', '>', '<']));
            Command::try_parse_from(words).unwrap_or_else(|error| panic!("{example}: {error}"));
        }
    }
}

#[test]
fn every_command_that_prints_data_has_json() {
    let mut commands = commands();
    commands.retain(|command| command.get_arguments().all(|it| it.get_long() != Some("json")));
    let mut without: Vec<_> = commands.iter().map(name).collect();
    without.sort_unstable();
    assert_eq!(without, ["fanfs completions", "fanfs init", "fanfs man", "fanfs serve"]);
}

#[test]
fn every_path_of_the_namespace_may_be_given_under_a_mount() {
    let mut checked = 0;
    for command in commands() {
        for path in command.get_positionals().filter(|argument| argument.get_id() == "path") {
            assert!(path.get_value_parser().type_id() == TypeId::of::<ClusterPath>(), "{}", name(&command));
            checked += 1;
        }
    }
    assert!(checked > 0);
}
