# What make prints. No command is shown. One that is slow or talkative goes behind a label:
#
#	$(call step,Compiling this) $(CXX) ...
#
# Its output then goes to a log, which is shown if it fails. make runs nothing after a failure, so
# for a verdict it starts itself again under steps.sh. Only that second make reads the rules.
#
# V=1 shows the commands and all their output. With -s, -n, -q or -t, make behaves as it always does.

STEPS := $(dir $(lastword $(MAKEFILE_LIST)))steps.sh
IS_PLAIN := $(strip $(foreach flag,s n q t,$(findstring $(flag),$(firstword -$(MAKEFLAGS)))))
IS_VERBOSE := $(filter-out 0,$(V))
# steps.sh sets STEP_LOGS.
STARTS_AGAIN := $(if $(STEP_LOGS)$(IS_PLAIN),,$(filter-out help,$(MAKECMDGOALS)))
step =

ifdef STARTS_AGAIN
.PHONY: verdict $(MAKECMDGOALS)
$(MAKECMDGOALS): verdict
	@:
verdict:
	@exec $(STEPS) verdict '$(MAKECMDGOALS)' $(MAKE) --no-print-directory \
	  -f $(firstword $(MAKEFILE_LIST)) $(MAKECMDGOALS)
else ifeq ($(IS_PLAIN)$(IS_VERBOSE),)
.SILENT:
step = $(if $(STEP_LOGS),exec $(STEPS) step '$(subst ','\'',$(1))')
endif
