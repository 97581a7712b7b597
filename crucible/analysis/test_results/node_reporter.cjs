// Reports each result of `node --test`, mocha, jest and vitest to the directory in CRUCIBLE_TEST_REPORTS, and
// prints nothing. `reporter_files.py` reads the reports. NODE_OPTIONS loads this file into every process of a
// check, on the project's version of Node.js, so it uses only old syntax and built-in modules.
'use strict'

const fs = require('fs')
const Module = require('module')
const path = require('path')
const { EventEmitter } = require('events')

const MAX_MESSAGE_CHARACTERS = 2000
const JEST_CONFIG_PATTERN = /^(package\.json|jest.*\.(json|[cm]?[jt]s))$/
const reportDirectory = process.env.CRUCIBLE_TEST_REPORTS
// Real paths. If there are any, other files need not run.
const selectedPaths = (process.env.CRUCIBLE_TEST_FILES || '').split('\n').filter(Boolean)
const nameCounts = new Map()
let reportDescriptor
let ownJestProcessor

function openReport() {
  const name = `${process.pid}-${Math.random().toString(16).slice(2)}.jsonl`
  reportDescriptor = fs.openSync(path.join(reportDirectory, name), 'a')
}

// The test runs that the tests themselves start are not the check's results.
function disableNestedReports() {
  delete process.env.CRUCIBLE_TEST_REPORTS
  delete process.env.CRUCIBLE_TEST_FILES
}

function addResult(file, name, status, message) {
  const fields = [file || '', name, status, String(message || '').slice(0, MAX_MESSAGE_CHARACTERS)]
  fs.writeSync(reportDescriptor, `${JSON.stringify(fields)}\n`)
}

function buildUniqueName(file, titles) {
  const name = titles.join(' > ')
  const count = (nameCounts.get(`${file}\0${name}`) || 0) + 1
  nameCounts.set(`${file}\0${name}`, count)
  return count === 1 ? name : `${name} [${count}]`
}

function isSelected(file) {
  return !selectedPaths.length || !file || !fs.existsSync(file) || selectedPaths.includes(fs.realpathSync(file))
}

function describeError(error) {
  return error ? `${error.name}: ${error.message}` : ''
}

// A reporter's failure must not change the run. It can only make results missing.
function callSafely(callback) {
  try {
    callback()
  } catch (_) {}
}

function observeEvents(listener) {
  const emit = EventEmitter.prototype.emit
  EventEmitter.prototype.emit = function (type, first, second) {
    callSafely(() => listener(this, type, first, second))
    return emit.apply(this, arguments)
  }
}

function reportNodeTest() {
  const titles = []
  const errorOutputs = new Map()
  const testFiles = new Set()
  const unfinishedFiles = new Set()
  let currentFile
  delete process.env.CRUCIBLE_TEST_REPORTS
  observeEvents((_, type, data) => {
    if (type === 'test:stderr') {
      const file = path.resolve(data.file)
      errorOutputs.set(file, ((errorOutputs.get(file) || '') + data.message).slice(-MAX_MESSAGE_CHARACTERS))
    } else if (type === 'test:start') {
      titles.splice(data.nesting, Infinity, data.name)
      if (!data.nesting) currentFile = data.entryFile || data.file
    } else if (type === 'test:enqueue') {
      if (path.resolve(data.name) === data.file) testFiles.add(data.file)
      else unfinishedFiles.add(data.entryFile || data.file)
    } else if (type === 'test:summary') {
      // A file's process sends a summary unless it exits early. The last summary, of the run, has no file.
      if (data.file) unfinishedFiles.delete(path.resolve(data.file))
      else unfinishedFiles.forEach((file) => testFiles.has(file) && addResult(file, '', 'unfinished'))
    } else if (type === 'test:pass' || type === 'test:fail') {
      const error = data.details.error
      const status = data.skip || data.todo ? 'skipped' : error ? 'failed' : 'passed'
      if (!data.nesting && path.resolve(data.name) === data.file) {
        addResult(data.file, '', status, errorOutputs.get(data.file))
      } else if (!error || error.failureType !== 'subtestsFailed') {
        if (data.details.type === 'suite' && status === 'passed') return
        const name = buildUniqueName(currentFile, [...titles.slice(0, data.nesting), data.name])
        addResult(currentFile, name, status, error && describeError(error.cause || error))
      }
    }
  })
}

function reportMocha() {
  const statuses = { pass: 'passed', fail: 'failed', pending: 'skipped' }
  const names = new Map()
  const unfinishedTests = new Set()
  let runner

  function addTestResult(test, status, error) {
    const original = (test.retriedTest && test.retriedTest()) || test
    if (!names.has(original)) names.set(original, buildUniqueName(test.file, test.titlePath()))
    if (status === 'unfinished') unfinishedTests.add(test)
    else unfinishedTests.delete(original)
    addResult(test.file, names.get(original), status, describeError(error))
  }

  function removeUnselectedTests(suite) {
    suite.tests = suite.tests.filter((test) => isSelected(test.file))
    suite.suites.forEach(removeUnselectedTests)
  }

  observeEvents((emitter, type, test, error) => {
    if (!runner && type === 'start' && emitter.suite && emitter.suite.eachTest) {
      runner = emitter
      disableNestedReports()
      removeUnselectedTests(runner.suite)
      runner.suite.eachTest((test) => addTestResult(test, 'unfinished'))
    } else if (emitter === runner && type === 'end') {
      unfinishedTests.forEach((test) => addTestResult(test, 'skipped')) // --grep or --bail omitted them.
    } else if (emitter === runner && statuses[type]) {
      addTestResult(test, statuses[type], error)
    }
  })
}

// Jest accepts one filter, so the project's own takes precedence.
function reportJest() {
  const configTexts = fs.readdirSync('.').filter((name) => JEST_CONFIG_PATTERN.test(name))
  const settings = [...process.argv, ...configTexts.map((name) => fs.readFileSync(name, 'utf8'))].join(' ')
  disableNestedReports()
  const loadModule = Module._load
  let isInstalled = false
  Module._load = function (request, parent) {
    const loaded = loadModule.apply(this, arguments)
    if (request === 'jest-config' && !isInstalled) {
      isInstalled = true
      callSafely(() => installJestProcessor(loaded, parent))
    }
    return loaded
  }
  if (!selectedPaths.length || /\bfilter\b/.test(settings)) return
  process.argv.splice(2, 0, `--filter=${__filename}`, '--passWithNoTests=true')
}

// Jest accepts one results processor, so this file replaces the project's own, and then calls it.
function installJestProcessor(jestConfig, parent) {
  const { readConfigs } = jestConfig

  function replaceProcessor(configs) {
    const ownPath = configs.globalConfig.testResultsProcessor
    const globalConfig = Object.freeze({ ...configs.globalConfig, testResultsProcessor: __filename })
    const finish = (processor) => {
      ownJestProcessor = processor
      return { ...configs, globalConfig }
    }
    const loadProcessor = ownPath && parent.require('jest-util').requireOrImportModule
    return loadProcessor ? loadProcessor(ownPath).then(finish) : finish(ownPath && require(ownPath))
  }

  jestConfig.readConfigs = function () {
    const configs = readConfigs.apply(this, arguments) // Old versions return no promise.
    return configs.then ? configs.then(replaceProcessor) : replaceProcessor(configs)
  }
}

function filterJestFiles(files) {
  const manifest = path.join(fs.realpathSync(process.argv[1]), '../../package.json')
  const usesPaths = parseInt(require(manifest).version, 10) >= 30
  return { filtered: files.filter(isSelected).map((test) => (usesPaths ? test : { test })) }
}

function processJestResults(run) {
  for (const { testFilePath: file, testExecError, testResults } of run.testResults) {
    if (testExecError) addResult(file, '', 'load_error')
    for (const test of testResults) {
      const name = buildUniqueName(file, [...test.ancestorTitles, test.title])
      const status = ['passed', 'failed'].includes(test.status) ? test.status : 'skipped'
      addResult(file, name, status, test.failureMessages[0])
    }
  }
  return ownJestProcessor ? ownJestProcessor(run) : run
}

// `--reporter` would replace the project's reporters, so this extends the class that calls them.
function reportVitest() {
  const key = 'crucible.patchVitest'
  disableNestedReports()
  globalThis[Symbol.for(key)] = patchVitest
  const hooks = Module.registerHooks({
    load(url, context, loadNext) {
      const loaded = loadNext(url, context)
      const isCore = /\/vitest\/dist\//.test(url) && /^(class Vitest|var Vitest = class) \{/m.test(loaded.source)
      if (!isCore) return loaded
      setImmediate(() => hooks.deregister())
      return { ...loaded, source: `${loaded.source}\n;globalThis[Symbol.for('${key}')](Vitest.prototype)` }
    },
  })
}

function patchVitest(prototype) {
  const { report, runFiles } = prototype
  if (!report || !runFiles) return
  prototype.report = function (event) {
    if (event === 'onFinished' || event === 'onTestRunEnd') {
      nameCounts.clear() // Some versions send both events.
      callSafely(() => this.state.getFiles().forEach((file) => addVitestResults(file.filepath, file, [])))
    }
    return report.apply(this, arguments)
  }
  prototype.runFiles = function (specifications, ...rest) {
    if (selectedPaths.length) this.config.passWithNoTests = true // They may be in another workspace member.
    return runFiles.call(this, specifications.filter(({ moduleId }) => isSelected(moduleId)), ...rest)
  }
}

function addVitestResults(file, task, titles) {
  const { state, errors = [] } = task.result || {}
  if (!task.tasks) {
    const status = { pass: 'passed', fail: 'failed', run: 'unfinished' }[state] || 'skipped'
    addResult(file, buildUniqueName(file, titles), status, describeError(errors[0]))
  } else if (!titles.length && !task.tasks.length && errors.length) {
    addResult(file, '', 'load_error')
  } else {
    task.tasks.forEach((child) => addVitestResults(file, child, [...titles, child.name]))
  }
}

function findReporter(script) {
  if (process.execArgv.includes('--test')) return reportNodeTest
  if (/\/(_?mocha|mocha\/lib\/cli\/cli)(\.[cm]?js)?$/.test(script)) return reportMocha
  if (/\/(\.?bin\/jest)(\.js)?$/.test(script)) return reportJest
  if (/\/(\.bin\/vitest|vitest\/vitest\.mjs)$/.test(script)) return reportVitest
}

// Jest calls this as a filter, with paths, and as a results processor.
module.exports = (value) => (Array.isArray(value) ? filterJestFiles(value) : processJestResults(value))

callSafely(() => {
  if (process.env.NODE_TEST_CONTEXT) {
    // This process runs one file for `node --test`, or a test started it.
    disableNestedReports()
    if (!isSelected(process.argv[1])) process.exit(0)
  } else if (reportDirectory && require('worker_threads').isMainThread) {
    const startReporter = findReporter(process.argv[1] || '')
    if (startReporter) {
      openReport()
      startReporter()
    }
  }
})

// Coverage reports include only scripts with a `file:` URL, and this one would lower the project's total.
//# sourceURL=crucible:node_reporter.cjs
